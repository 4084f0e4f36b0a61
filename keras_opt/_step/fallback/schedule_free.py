"""Schedule-free AdamW in TensorFlow's own ops, divided into the stages of Keras's step.

It is the equivalent of `tf_ops/cc/core/rules/schedule_free_adam_w.inc`.
"""

import dataclasses
import sys

import tensorflow as tf

from keras_opt._compat.variables import get_replica_variable
from keras_opt._state.schedule_free import SQUARED_RATE_SUM, interpolate_iterate, read_iterate
from keras_opt._state.weight_state import WeightState
from keras_opt._step.gradient_math import multiply_by_scalar
from keras_opt._step.inputs import StepInputs
from tf_ops.step import Number, as_float64


def _compute_warmup_factor(warmup_steps: Number, update_number: tf.Tensor) -> tf.Tensor:
    return update_number / tf.maximum(as_float64(warmup_steps), update_number)


def _get_min_velocity(dtype: tf.DType) -> float:
    return 2.0**-990 if dtype.real_dtype == tf.float64 else 2.0**-100


@dataclasses.dataclass(frozen=True, slots=True)
class ScheduleFreeDecision:
    """The scalars of one update, in float64.

    Attributes:
        beta_1: The share of the average `x` in the training point `y`.
        warmup_factor: The factor of the learning rate.
        holds_average: Whether the weights hold `x` before the update.
        squared_rate_sum: The state after the update.
    """

    beta_1: tf.Tensor
    warmup_factor: tf.Tensor
    holds_average: tf.Tensor
    squared_rate_sum: tf.Tensor

    def prepare_weight(self, weight: WeightState, target: tf.Variable, scale: tf.Tensor) -> None:
        """Assigns `y` to `target`, and initializes `z` where no update has reached it."""
        value = target.read_value()
        iterate = read_iterate(weight, value)
        fraction = tf.cast(self.holds_average & tf.not_equal(scale, 0), tf.float64)
        target.assign(interpolate_iterate(weight, value, fraction * (1 - self.beta_1)))
        get_replica_variable(weight.slots["momentum"]).assign(iterate)

    def apply_weight_decay(self, weight: WeightState, target: tf.Variable, rate: tf.Tensor) -> None:
        """Subtracts `rate * y` from `z`, and moves `y` so that `x` is unchanged."""
        change = multiply_by_scalar(target.read_value(), rate * self.warmup_factor)
        get_replica_variable(weight.slots["momentum"]).assign_sub(change)
        target.assign_sub(multiply_by_scalar(change, 1 - self.beta_1))


def decide_schedule_free(inputs: StepInputs, update_number: tf.Tensor) -> ScheduleFreeDecision:
    """The equivalent of the rule's `DeriveArguments`."""
    warmup_factor = _compute_warmup_factor(inputs.hyperparameters["warmup_steps"], update_number)
    squared_rate = tf.square(inputs.learning_rate * warmup_factor)
    old_sum = get_replica_variable(inputs.store.scalars[SQUARED_RATE_SUM]).value()
    new_sum = tf.where(
        tf.equal(old_sum, 0), squared_rate * update_number, tf.abs(old_sum) + squared_rate
    )
    return ScheduleFreeDecision(
        beta_1=as_float64(inputs.hyperparameters["beta_1"]),
        warmup_factor=warmup_factor,
        holds_average=old_sum <= 0,
        squared_rate_sum=tf.maximum(new_sum, as_float64(sys.float_info.min)),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class ScheduleFreeUpdate:
    """The body of `update_step`. All fields are float64 scalars.

    Attributes:
        learning_rate: The optimizer's rate, before the warm-up and any per-weight scale.
        update_number: The number of this update, from 1.
        squared_rate_sum: The state, which already includes this update.
    """

    beta_1: tf.Tensor
    beta_2: tf.Tensor
    epsilon: tf.Tensor
    warmup_steps: tf.Tensor
    learning_rate: tf.Tensor
    update_number: tf.Tensor
    squared_rate_sum: tf.Tensor

    def apply(
        self, weight: WeightState, target: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor
    ) -> None:
        """Updates `target`, which holds `y`, and the slots. `rate` includes the weight's scale."""
        warmup_factor = _compute_warmup_factor(self.warmup_steps, self.update_number)
        squared_rate = tf.square(self.learning_rate * warmup_factor)
        average_rate = tf.math.divide_no_nan(
            squared_rate, tf.maximum(self.squared_rate_sum, squared_rate)
        )
        iterate, velocity = (
            get_replica_variable(weight.slots[x]) for x in ("momentum", "velocity")
        )
        y, z, v = target.read_value(), iterate.read_value(), velocity.read_value()
        v += multiply_by_scalar(gradient * gradient - v, 1 - self.beta_2)
        min_velocity = _get_min_velocity(v.dtype)
        v = tf.where(tf.abs(v) < min_velocity, tf.constant(min_velocity, v.dtype), v)
        root = tf.sqrt(multiply_by_scalar(v, 1 / (1 - self.beta_2**self.update_number)))
        change = multiply_by_scalar(gradient, rate * warmup_factor)
        change /= root + tf.cast(self.epsilon, root.dtype)
        velocity.assign(v)
        iterate.assign(z - change)
        target.assign_add(
            multiply_by_scalar(z - y, average_rate)
            - multiply_by_scalar(change, 1 - self.beta_1 * (1 - average_rate))
        )
