"""Computes the value that a weight takes when its moving average replaces it."""

import dataclasses

import tensorflow as tf

from keras_opt._compat.distribute import (
    get_writable_variable,
    is_updating_replica,
    wait_for_remote_write,
)
from keras_opt._compat.variables import Variable, unwrap_variable
from keras_opt._state.master_weights import CorrectionFormat, reconcile_master_weight
from keras_opt._state.slot_formats import get_compute_dtype_name


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class MasteredVariable:
    """A variable and its master, if it has one, as a single value in the compute dtype."""

    variable: Variable
    master: tf.Variable | None = None

    def read_value(self) -> tf.Tensor:
        value = reconcile_master_weight(unwrap_variable(self.variable), self.master)
        return self.cast_to_compute_dtype(value)

    def assign_value(self, value: tf.Tensor) -> None:
        """Assigns `value` in eager mode or a graph, in a replica or a cross-replica context."""
        if not is_updating_replica(self.variable):
            return
        for variable in (self.variable, self.master):
            if variable is not None:
                target = unwrap_variable(get_writable_variable(variable))
                if target.dtype == tf.int8:
                    target.assign(CorrectionFormat(self.variable).encode(value))
                else:
                    target.assign(tf.cast(value, target.dtype))
                wait_for_remote_write(target)

    def cast_to_compute_dtype(self, value: tf.Tensor) -> tf.Tensor:
        return tf.cast(value, get_compute_dtype_name(self.variable))

    def cast_to_variable_dtype(self, value: tf.Tensor) -> tf.Tensor:
        return tf.cast(value, unwrap_variable(self.variable).dtype)


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class AveragedWeight:
    """A weight, and the moving average that can replace it.

    Attributes:
        weight: The variable to write. It need not be the one that was averaged.
        average: The moving average.
        has_updates: Whether `iterations` is positive. Otherwise the next step discards `average`.
        is_filled: Whether a step is known to have written `average`. Otherwise its elements that
            are exactly zero count as unfilled.
    """

    weight: MasteredVariable
    average: MasteredVariable
    has_updates: tf.Tensor
    is_filled: tf.Tensor

    def read_average(self, training_value: tf.Tensor) -> tf.Tensor:
        """Returns the average in the compute dtype, given the weight's value in training."""
        return self.weight.cast_to_compute_dtype(self.average.read_value())

    def compute_value(self, training_value: tf.Tensor | None = None) -> tf.Tensor:
        """Returns the constrained average, or `training_value` if that is unfilled.

        `training_value` defaults to the weight's current value.
        """
        current = self.weight.read_value() if training_value is None else training_value
        average = self.read_average(current)
        mask = self.has_updates & (self.is_filled | tf.not_equal(average, 0))
        value = tf.where(mask, average, current)
        if self.weight.variable.constraint is None:
            return value
        constrained = apply_constraint(self.weight.variable, value)
        return tf.where(tf.reduce_any(mask), constrained, current)


def apply_constraint(variable: Variable, value: tf.Tensor) -> tf.Tensor:
    """Applies the constraint of `variable` in the dtype of `value`, which may be the master's."""
    try:
        constrained = variable.constraint(value)
    except TypeError, ValueError, tf.errors.InvalidArgumentError:
        if value.dtype == (dtype := unwrap_variable(variable).dtype):
            raise
        # The constraint accepts only half precision, for example because it holds a mask.
        constrained = variable.constraint(tf.cast(value, dtype))
    return tf.cast(constrained, value.dtype)
