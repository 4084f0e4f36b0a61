"""Hyperparameters from other frameworks, in forms that a Keras 3 optimizer can evaluate."""

import sys
from collections.abc import Mapping
from typing import Self

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("keras_opt")
class TFKerasSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A `tf_keras` schedule, which Keras 3 would call without the step."""

    def __init__(self, schedule: keras.optimizers.schedules.LearningRateSchedule) -> None:
        self.schedule = schedule

    def __call__(self, step: tf.Tensor | keras.Variable) -> tf.Tensor:
        return self.schedule(tf.convert_to_tensor(step))

    def get_config(self) -> dict[str, object]:
        import tf_keras

        return {"schedule": tf_keras.optimizers.schedules.serialize(self.schedule)}

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        import tf_keras

        return cls(tf_keras.optimizers.schedules.deserialize(config["schedule"]))


class GraphScalar:
    """A callable hyperparameter that returns a scalar tensor of a session's graph, or a number."""

    def __init__(self, value: tf.Tensor | float) -> None:
        self._value = value

    def __call__(self) -> tf.Tensor | float:
        return self._value


def adapt_source(value: object) -> object:
    """Wraps a `tf_keras` schedule or a scalar of a session's graph, and returns any other value."""
    if isinstance(value, tf.Tensor) and tf.is_symbolic_tensor(value):
        is_scalar = value.shape.is_compatible_with([]) and value.dtype.is_floating
        return GraphScalar(value) if is_scalar and not value.graph.building_function else value
    if callable(value) and (tf_keras := sys.modules.get("tf_keras")) is not None:
        is_schedule = isinstance(value, tf_keras.optimizers.schedules.LearningRateSchedule)
        return TFKerasSchedule(value) if is_schedule else value
    return value
