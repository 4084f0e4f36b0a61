"""Converts the weights of schedule-free AdamW between the training point and the average.

With the names of the paper, a weight holds `y = (1 - beta_1) * z + beta_1 * x` in training and the
average `x` for evaluation. `tf_ops/cc/core/rules/schedule_free_adam_w.inc` describes the state.
"""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_opt._compat.distribute import get_writable_variable
from keras_opt._compat.variables import Variable, get_variable_key, unwrap_variable
from keras_opt._state.averaged_weights import AveragedWeight, MasteredVariable
from keras_opt._state.training_weights import TrainingWeights
from keras_opt._state.weight_state import WeightState

# The key in `SlotStore.scalars` and in files. It is positive only while the weights hold `y`.
SQUARED_RATE_SUM = "squared_rate_sum"


def _read_variable(variable: Variable) -> tf.Tensor:
    return tf.convert_to_tensor(unwrap_variable(get_writable_variable(variable)))


def read_iterate(weight: WeightState, value: tf.Tensor) -> tf.Tensor:
    """Returns `z`, which is the weight's `value` for an element that no update has reached."""
    is_initial = tf.equal(_read_variable(weight.slots["velocity"]), 0)
    return tf.where(is_initial, value, _read_variable(weight.slots["momentum"]))


def interpolate_iterate(weight: WeightState, value: tf.Tensor, fraction: tf.Tensor) -> tf.Tensor:
    """Returns `value + (z - value) * fraction`, where `value` is the weight's."""
    return value + (read_iterate(weight, value) - value) * tf.cast(fraction, value.dtype)


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class InterpolatedWeight(AveragedWeight):
    """A weight whose average is computed from `y` and `z`. Its `average` attribute is `z`."""

    state: WeightState
    beta_1: tf.Tensor

    def read_average(self, training_value: tf.Tensor) -> tf.Tensor:
        return interpolate_iterate(self.state, training_value, 1 - 1 / self.beta_1)


class IterateAverages:
    """The conversions of one optimizer's weights. Each changes only the weights in `variables`.

    Args:
        weights: The optimizer's weights.
        squared_rate_sum: The variable whose sign says which point the weights hold.
        beta_1: The optimizer's `beta_1`, as a float64 scalar.
        training_weights: Holds `y` during a swap.
    """

    def __init__(
        self,
        weights: Sequence[WeightState],
        squared_rate_sum: Variable,
        beta_1: tf.Tensor,
        training_weights: TrainingWeights,
    ) -> None:
        self._weights = [weight for weight in weights if not weight.is_overwritten]
        self._squared_rate_sum = MasteredVariable(squared_rate_sum)
        self._beta_1 = beta_1
        self._training_weights = training_weights

    def _read_sum(self) -> tf.Tensor:
        return _read_variable(self._squared_rate_sum.variable)

    def _describe_weight(self, weight: WeightState, is_training: tf.Tensor) -> InterpolatedWeight:
        return InterpolatedWeight(
            weight=MasteredVariable(weight.variable, weight.master),
            average=MasteredVariable(weight.slots["momentum"]),
            has_updates=is_training,
            is_filled=is_training,
            state=weight,
            beta_1=self._beta_1,
        )

    def _describe_all_weights(self) -> list[InterpolatedWeight]:
        return [self._describe_weight(weight, tf.constant(True)) for weight in self._weights]

    def compute_average(self, weight: WeightState) -> tf.Tensor:
        """Returns `x` under the weight's constraint, whichever point the weight holds."""
        return self._describe_weight(weight, self._read_sum() > 0).compute_value()

    def mark_averaged(self) -> None:
        """Records that the weights hold `x`, and that no swap is to be reversed."""
        self._squared_rate_sum.assign_value(-tf.abs(self._read_sum()))
        self._training_weights.discard_values()

    def swap_in_averages(self, variables: Sequence[Variable]) -> bool:
        """Assigns `x` and keeps `y` for `reverse_swap`. Returns whether that was done already."""
        was_swapped = self.reverse_swap()
        if (total := self._read_sum()) > 0:
            self._training_weights.swap_in_averages(self._describe_all_weights(), variables)
            self._squared_rate_sum.assign_value(-total)
        return was_swapped

    def reverse_swap(self) -> bool:
        """Assigns the `y` that `swap_in_averages` kept, and returns whether there was one."""
        if self._training_weights.is_empty():
            return False
        total = self._read_sum()
        if total < 0 and self._training_weights.restore_weights(self._describe_all_weights()):
            self._squared_rate_sum.assign_value(-total)
            return True
        self._training_weights.discard_values()
        return False

    def restore_training_weights(self, variables: Sequence[Variable]) -> None:
        """Assigns `y` if the weights hold `x`: exactly after a swap, and otherwise to rounding."""
        # A sum of zero has no sign to record the change, so the next update derives `y`.
        total = self._read_sum()
        if tf.executing_eagerly() and (total >= 0 or self.reverse_swap()):
            return
        fraction = tf.cast(total < 0, tf.float64) * (1 - self._beta_1)
        keys = set(map(get_variable_key, variables))
        for weight in self._weights:
            if get_variable_key(weight.variable) in keys:
                target = MasteredVariable(weight.variable, weight.master)
                target.assign_value(interpolate_iterate(weight, target.read_value(), fraction))
        self._squared_rate_sum.assign_value(tf.abs(total))
