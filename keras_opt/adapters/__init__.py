"""Adapters that run a fused optimizer's step from `tf_keras` and from `tf.compat.v1` graphs."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

import keras
import wrapt

from keras_opt.adapters.v1_optimizer import V1Optimizer

if TYPE_CHECKING:
    from keras_opt.adapters.tf_keras_optimizer import TFKerasOptimizer

__all__ = ["as_tf_keras_optimizer", "as_v1_optimizer"]


def as_tf_keras_optimizer(optimizer: keras.Optimizer) -> TFKerasOptimizer:
    """Returns a `tf_keras` optimizer that runs the step of `optimizer`, and shares its state.

    Args:
        optimizer: A fused optimizer, or a `keras_opt.LossScaleOptimizer` around one. Under
            `tf.distribute`, construct it in the strategy's scope.

    Example:

    ```python
    optimizer = keras_opt.as_tf_keras_optimizer(keras_opt.Adam(lazy=True))
    model.compile(optimizer, "mse")
    ```
    """
    if importlib.util.find_spec("tf_keras") is None:
        raise ImportError(
            "`as_tf_keras_optimizer` needs the package tf-keras, of the same minor version as "
            "TensorFlow. Run `pip install tf-keras`."
        )
    from keras_opt.adapters.tf_keras_optimizer import create_adapter

    return create_adapter(optimizer)


def as_v1_optimizer(optimizer: keras.Optimizer) -> V1Optimizer:
    """Returns a `tf.compat.v1.train.Optimizer` that runs the step of `optimizer`.

    Args:
        optimizer: A fused optimizer, or a `keras_opt.LossScaleOptimizer` around one. Construct it
            in the graph that it trains. Its learning rate may be a tensor of that graph.

    Example:

    ```python
    optimizer = keras_opt.as_v1_optimizer(keras_opt.Adam(learning_rate))
    train_op = optimizer.minimize(loss, tf.compat.v1.train.get_or_create_global_step())
    ```
    """
    return V1Optimizer(optimizer)


# `load_model` and `compile` need the adapter to be registered. Importing `tf_keras` takes seconds,
# so that happens only once the program has imported it, before or after this package.
wrapt.register_post_import_hook(
    lambda _: importlib.import_module(f"{__name__}.tf_keras_optimizer"), "tf_keras"
)
