"""The private names of `tf_keras`. Importing this module imports that package."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from keras.src.saving import saving_lib
from tf_keras.src.mixed_precision import loss_scale_optimizer

from keras_opt._compat.distribute import get_strategy
from keras_opt._compat.optimizer_attributes import (
    get_call_counter,
    get_learning_rate_source,
    get_trainable_variables,
)
from keras_opt._compat.wrappers import unwrap_loss_scale

# The path of the Keras 3 optimizer in the group that `tf_keras` gives to its adapter.
_ROOT_PATH = "optimizer"
# The names in a SavedModel of the optimizer's weights and of its `variables`.
_WEIGHTS_KEY, _STATE_KEY = "fused_weights", "fused_variables"
# A child that a checkpoint has for a built optimizer of each of the two families in `tf_keras`.
_STOCK_CHECKPOINT_KEYS = "_index_dict", "iter"

BaseLossScaleOptimizer = loss_scale_optimizer.BaseLossScaleOptimizer


class _NestedStore(saving_lib.H5IOStore):
    """Keras 3's store, on one group of a file that `tf_keras` has opened."""

    def __init__(self, group: Any, mode: str) -> None:
        self._root_group = group
        super().__init__("", mode=mode)

    def _get_h5_file(self, *_: object, **__: object) -> Any:
        return self._root_group

    def __bool__(self) -> bool:
        return True


class DelegatingOptimizer(tf_keras.optimizers.Optimizer):
    """A `tf_keras` optimizer without state of its own, so it omits the base class's constructor."""

    _mesh, _run_with_dtensor = None, False
    is_from_config = False

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.fused_optimizer = optimizer

    @property
    def _built(self) -> bool:
        return self.fused_optimizer.built

    @property
    def _distribution_strategy(self) -> tf.distribute.Strategy:
        return get_strategy(self.fused_optimizer)

    @property
    def _learning_rate(self) -> object:
        """The `TensorBoard` callback logs the learning rate if this is a `tf_keras` schedule."""
        source = get_learning_rate_source(unwrap_loss_scale(self.fused_optimizer))
        return getattr(source, "schedule", source)

    def _trackable_children(self, save_type: str = "checkpoint", **_: object) -> dict[str, object]:
        optimizer = self.fused_optimizer
        children = {"fused_optimizer": optimizer}
        if save_type == "checkpoint":
            return children
        # A SavedModel loads this object as a `RestoredOptimizer`, which expects the last two.
        counter, wrap = (
            get_call_counter(unwrap_loss_scale(optimizer)),
            tf.__internal__.tracking.wrap,
        )
        return children | {
            _WEIGHTS_KEY: wrap(get_trainable_variables(optimizer)),
            _STATE_KEY: wrap(list(optimizer.variables)),
            "_iterations": counter,
            "_variables": wrap([counter]),
        }

    def _lookup_dependency(self, name: str, *args: object, **kwargs: object) -> object:
        if name in _STOCK_CHECKPOINT_KEYS:
            warnings.warn(
                "The checkpoint has the state of a `tf_keras` optimizer, which a keras_opt "
                "optimizer does not load. Its moments and `iterations` start afresh.",
                stacklevel=2,
            )
        return super()._lookup_dependency(name, *args, **kwargs)

    def _create_or_restore_slot_variable(self, **_: object) -> None:
        """Ignores a legacy optimizer's slot, for which the base class would raise."""

    def copy_loaded_state(self, loaded: object) -> None:
        """Continues from the optimizer of a SavedModel, which `load_model` would discard."""
        if self.is_from_config and (weights := getattr(loaded, _WEIGHTS_KEY, None)):
            self.build(weights)
            self.set_weights([variable.numpy() for variable in getattr(loaded, _STATE_KEY)])

    def save_own_variables(self, store: Any) -> None:
        nested = _NestedStore(store, "w")
        saving_lib._save_state(self.fused_optimizer, nested, None, _ROOT_PATH, set())

    def load_own_variables(self, store: Any) -> None:
        nested = _NestedStore(getattr(store, "_group", store), "r")
        saving_lib._load_state(self.fused_optimizer, nested, None, _ROOT_PATH, False, set())


def bind_call_counter(optimizer: keras.Optimizer, variable: tf.Variable) -> None:
    """Replaces the storage of the optimizer's step counter with the user's `variable`."""
    get_call_counter(optimizer)._value = variable


def install_compile_hook(adapt: Callable[[object], object]) -> None:
    """Makes `Model.compile` pass each optimizer through `adapt`."""
    get_optimizer = tf_keras.Model._get_optimizer

    @functools.wraps(get_optimizer)
    def get_adapted_optimizer(model: tf_keras.Model, optimizer: object) -> object:
        result = get_optimizer(model, tf.nest.map_structure(adapt, optimizer))
        if not isinstance(result, DelegatingOptimizer):
            return result
        result.copy_loaded_state(getattr(model, "optimizer", None))
        # A `.keras` file otherwise omits the loss scale that `compile` added, and loading adds it
        # again only if the global policy is `mixed_float16`.
        if hasattr(model, "_compile_config"):
            model._compile_config.config["optimizer"] = result
        return result

    tf_keras.Model._get_optimizer = get_adapted_optimizer


def install_training_hook(callback: Callable[[tf_keras.Model], None]) -> None:
    """Makes `fit` and `train_on_batch` call `callback(model)` before their first forward pass."""
    make_train_function = tf_keras.Model.make_train_function

    @functools.wraps(make_train_function)
    def prepare_training(model: tf_keras.Model, *args: object, **kwargs: object) -> object:
        callback(model)
        return make_train_function(model, *args, **kwargs)

    tf_keras.Model.make_train_function = prepare_training


def install_loss_scale_hook(create_wrapper: Callable[..., object | None]) -> None:
    """Makes `LossScaleOptimizer(...)` return `create_wrapper(...)`, unless that is `None`."""
    metaclass = loss_scale_optimizer.LossScaleOptimizerMetaclass
    construct = metaclass.__call__

    @functools.wraps(construct)
    def construct_wrapper(cls: type, *args: object, **kwargs: object) -> object:
        is_stock = cls in (BaseLossScaleOptimizer, loss_scale_optimizer.LossScaleOptimizerV3)
        wrapper = create_wrapper(*args, **kwargs) if is_stock else None
        return construct(cls, *args, **kwargs) if wrapper is None else wrapper

    metaclass.__call__ = construct_wrapper
