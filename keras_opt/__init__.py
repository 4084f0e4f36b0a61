"""Fused optimizers for Keras 3 on TensorFlow."""

from keras_opt._compat.environment import validate_environment as _validate_environment
from keras_opt._version import __version__

_validate_environment()

from keras_opt._wrapper_hook import install_wrapper_hook as _install_wrapper_hook  # noqa: E402
from keras_opt.adapters import as_tf_keras_optimizer, as_v1_optimizer  # noqa: E402
from keras_opt.callbacks import StepMonitor, SwapEMAWeights  # noqa: E402
from keras_opt.conversion import fuse, unfuse  # noqa: E402
from keras_opt.loss_scale import LossScaleOptimizer  # noqa: E402
from keras_opt.optimizers.adadelta import Adadelta  # noqa: E402
from keras_opt.optimizers.adafactor import Adafactor  # noqa: E402
from keras_opt.optimizers.adagrad import Adagrad  # noqa: E402
from keras_opt.optimizers.adam import Adam  # noqa: E402
from keras_opt.optimizers.adamax import Adamax  # noqa: E402
from keras_opt.optimizers.adamw import AdamW  # noqa: E402
from keras_opt.optimizers.ftrl import Ftrl  # noqa: E402
from keras_opt.optimizers.lamb import Lamb  # noqa: E402
from keras_opt.optimizers.lion import Lion  # noqa: E402
from keras_opt.optimizers.muon import Muon  # noqa: E402
from keras_opt.optimizers.nadam import Nadam  # noqa: E402
from keras_opt.optimizers.rmsprop import RMSprop  # noqa: E402
from keras_opt.optimizers.schedule_free_adamw import ScheduleFreeAdamW  # noqa: E402
from keras_opt.optimizers.sgd import SGD  # noqa: E402

_install_wrapper_hook()

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "LossScaleOptimizer",
    "Muon",
    "Nadam",
    "RMSprop",
    "ScheduleFreeAdamW",
    "StepMonitor",
    "SwapEMAWeights",
    "__version__",
    "as_tf_keras_optimizer",
    "as_v1_optimizer",
    "fuse",
    "unfuse",
]
