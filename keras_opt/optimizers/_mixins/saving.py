"""The methods through which Keras and TensorFlow save and load a fused optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import keras
import numpy.typing as npt
import tensorflow as tf

from keras_opt._compat.checkpoints import CheckpointAware, CheckpointNode, get_variable_attributes
from keras_opt._compat.distribute import enter_cross_replica_context
from keras_opt._compat.file_groups import INNER_OPTIMIZER, FileGroup, FileStore
from keras_opt._compat.saving import get_own_variables
from keras_opt._state import checkpoint_loading, file_loading, restoration, serialization
from keras_opt._state.factored_state import insert_reconstructed_velocities
from keras_opt._state.serialization import Config, CustomObjects
from keras_opt._state.variable_values import set_optimizer_weights
from keras_opt.optimizers._mixins.configuration import ConfigurationMixin, validate_built


class SavingMixin(ConfigurationMixin, CheckpointAware):
    """Saves and loads the config and the state."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Makes the outermost `build` restore pending state, once every variable exists."""
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "build" in vars(base))
        if owner is cls or not issubclass(owner, SavingMixin):
            cls.build = cls._extend_build(cls.build)  # type: ignore[method-assign]

    @staticmethod
    def _extend_build(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        @tf.autograph.experimental.do_not_convert
        def build_and_restore(self: SavingMixin, *args: object, **kwargs: object) -> None:
            build(self, *args, **kwargs)
            if type(self).build is build_and_restore:
                self._restore_pending_state()

        return build_and_restore

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**kwargs)  # type: ignore[arg-type]
        layout = self.fused_state.layout
        layout.optimizer_class, layout.rule = type(self).__name__, self.SPEC.rule.name
        layout.variables = get_own_variables(self)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        # This assignment is all that a member sees of a `MultiOptimizer` before `build`.
        if name == "loss_scale_factor" and serialization.FUSED_STATE_KEY in vars(self):
            self.fused_state.layout.is_member |= not self.built

    @property
    def variables(self) -> list[keras.Variable]:
        """The variables of the stock optimizer, followed by the masters."""
        # Keras's constructor runs before `fused_state` exists.
        state = vars(self).get(serialization.FUSED_STATE_KEY)
        if state is None or state.layout.is_member:
            return insert_reconstructed_velocities(super().variables)
        return [*super().variables, *state.layout.extra_variables]

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        """As in Keras, with or without the masters. State of another precision is converted."""
        validate_built(self, "set_weights")
        set_optimizer_weights(self.variables, weights)
        restoration.clear_has_average(self.fused_state)

    # Keras files, pickle and `copy`.

    def save_own_variables(self, store: FileStore) -> None:
        serialization.save_values(self.fused_state.layout.describe_variables(), store)

    def load_own_variables(self, store: FileStore) -> None:
        group = FileGroup.from_store(store)
        file_loading.load_optimizer(group, self.fused_state, self.name, is_built=self.built)

    # Checkpoints.

    def _begin_restore(self, node: CheckpointNode) -> None:
        # The saved optimizer can be a loss-scale wrapper around the one whose state applies here.
        source = node.get_children().get(INNER_OPTIMIZER, node)
        reserved = checkpoint_loading.list_reserved_nodes(node, is_wrapper=False)
        node.reserve_nodes(reserved, functools.partial(self.restore_from_node, source))

    def restore_from_node(self, node: CheckpointNode, loaded_count: int = 0) -> None:
        """Restores this optimizer from a checkpoint. It is not public API."""
        checkpoint_loading.restore_optimizer(
            node,
            self.fused_state,
            get_variable_attributes(self),
            self.name,
            is_built=self.built,
            loaded_count=loaded_count,
        )

    def call_when_restored(self, callback: Callable[[], None]) -> None:
        """Calls `callback` now, or after `build` if that has state to restore. Not public API."""
        if (layout := self.fused_state.layout).pending is None:
            callback()
        else:
            layout.restore_callbacks.append(callback)

    def _restore_pending_state(self) -> None:
        layout = self.fused_state.layout
        if (pending := layout.pending) is None or not self.built:
            return
        callbacks, layout.restore_callbacks, layout.pending = layout.restore_callbacks, [], None
        with tf.init_scope():
            if pending.node is None:
                file_loading.restore_state(pending, self.fused_state, self.name)
            else:
                self.restore_from_node(pending.node, pending.loaded_count)
            # The first step may call `build` in one replica's context.
            with enter_cross_replica_context():
                for callback in callbacks:
                    callback()

    # The config.

    def get_config(self) -> Config:
        config, options = super().get_config(), self.fused_state.options
        for name, source in self._get_hyperparameter_sources().items():
            config[name] = serialization.serialize_hyperparameter(source)
        for name, default in self.SPEC.extra_arguments.items():
            if getattr(self, name) != default:
                config[name] = getattr(self, name)
        if overrides := serialization.serialize_overrides(options.overrides):
            config[serialization.WEIGHT_OPTIONS_KEY] = overrides
            if (weights := options.get_indexed_weights()) is not None:
                config[serialization.WEIGHTS_KEY] = serialization.serialize_weights(weights)
        if (selection := options.matrix_selection) is not None:
            config[serialization.SELECTION_KEY] = serialization.serialize_selection(selection)
        return config

    @classmethod
    def from_config(cls, config: Config, custom_objects: CustomObjects = None) -> Self:
        config = dict(config)
        overrides = config.pop(serialization.WEIGHT_OPTIONS_KEY, [])
        weights = config.pop(serialization.WEIGHTS_KEY, None)
        selection = config.pop(serialization.SELECTION_KEY, None)
        for name in cls.SPEC.hyperparameters.keys() & config.keys():
            config[name] = serialization.deserialize_hyperparameter(config[name], custom_objects)
        optimizer = super().from_config(config, custom_objects)
        options = optimizer.fused_state.options
        options.overrides += serialization.deserialize_overrides(overrides, custom_objects)
        if weights is not None:
            options.config_weights = serialization.deserialize_weights(weights)
        if selection is not None:
            options.matrix_selection = serialization.deserialize_selection(selection)
        return optimizer
