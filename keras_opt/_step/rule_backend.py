"""What the fused and fallback backends share: everything around the application of the rule."""

import abc
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from keras_opt._compat.variables import assign_if, get_replica_variable
from keras_opt._state.averaged_weights import apply_constraint
from keras_opt._state.weight_state import WeightState
from keras_opt._step.backend import Measurement, StepDecision, UpdateResult, combine_conditions
from keras_opt._step.gradient_math import densify_gradient
from keras_opt._step.inputs import StepInputs
from tf_ops.step import Gradient, Number, as_float64


class RuleBackend[Decision: StepDecision](abc.ABC):
    """A `StepBackend` for a fused optimizer. A subclass decides, and updates the trained weights.

    This class handles the variables with `overwrite_with_gradient`, and the weights' constraints.
    """

    def __init__(self, inputs: StepInputs, gradients: Sequence[Gradient]) -> None:
        self._inputs = inputs
        self._weights: list[WeightState] = []
        self._gradients: list[Gradient] = []
        self._overwrites: list[tuple[WeightState, tf.Tensor]] = []
        for weight, gradient in zip(inputs.weights, gradients, strict=True):
            if weight.is_overwritten:
                value = densify_gradient(gradient, weight.variable, weight.path)
                self._overwrites.append((weight, value))
            else:
                self._weights.append(weight)
                self._gradients.append(gradient)
        # These have no gradient in this call, but an earlier call may have accumulated one.
        self._idle_weights = (
            inputs.store.list_other_weights(self._weights) if inputs.uses_accumulation else []
        )
        self._constrained_weights = [x for x in self._weights if x.variable.constraint is not None]
        self._constrained_idle_weights = [
            (weight, has_accumulated_gradient(weight))
            for weight in self._idle_weights
            if weight.variable.constraint is not None
        ]

    @abc.abstractmethod
    def _measure_gradients(self) -> Measurement:
        """Measures `_gradients`, as far as the decision depends on them."""

    @abc.abstractmethod
    def decide(self, measurement: Measurement) -> Decision: ...

    @abc.abstractmethod
    def _apply_rule(self, decision: Decision) -> UpdateResult:
        """Updates `_weights`, `_idle_weights` and their state."""

    @abc.abstractmethod
    def commit(self, decision: Decision, result: UpdateResult) -> None: ...

    def _needs_conditions(self) -> bool:
        """Returns whether `update` reads `is_accepted` or `is_update_step` from the decision."""
        return bool(self._overwrites or self._constrained_weights or self._inputs.uses_accumulation)

    def measure(self) -> Measurement:
        measurement = self._measure_gradients()
        if not self._overwrites or not self._inputs.may_skip:
            return measurement
        flags = [tf.reduce_all(tf.math.is_finite(value)) for _, value in self._overwrites]
        return dataclasses.replace(measurement, is_finite=tf.reduce_all(flags))

    def update(self, decision: Decision) -> UpdateResult:
        # Every check comes before the first write, and every other write follows the rule's.
        with tf.control_dependencies([value for _, value in self._overwrites]):
            result = self._apply_rule(decision)
        with tf.control_dependencies(result.dependencies):
            for weight, value in self._overwrites:
                _overwrite_weight(decision, weight, value)
            if self._inputs.uses_accumulation:
                self._reset_idle_overwrite_accumulators(decision)
            for weight in self._constrained_weights:
                _apply_constraint(decision.is_accepted, weight)
            for weight, has_gradient in self._constrained_idle_weights:
                _apply_constraint(combine_conditions(decision.is_accepted, has_gradient), weight)
        return result

    def _reset_idle_overwrite_accumulators(self, decision: StepDecision) -> None:
        for weight in self._inputs.store.weights:
            if weight.is_overwritten and weight not in self._inputs.weights:
                zeros = tf.zeros(weight.variable.shape)
                assign_if(decision.get_update_condition(), weight.accumulator, zeros)


def compute_unscale_factor(inputs: StepInputs) -> Number:
    """Returns the reciprocal of the dynamic or static loss scale."""
    if inputs.loss_scale is not None:
        return 1 / as_float64(inputs.loss_scale.read_scale())
    if inputs.hyperparameter_sources["loss_scale_factor"] is not None:
        return 1 / inputs.hyperparameters["loss_scale_factor"]
    return 1.0


def has_accumulated_gradient(weight: WeightState) -> tf.Tensor:
    return tf.reduce_any(tf.not_equal(get_replica_variable(weight.accumulator), 0))


def _overwrite_weight(decision: StepDecision, weight: WeightState, gradient: tf.Tensor) -> None:
    """Assigns `gradient` to the weight. As in Keras, such gradients accumulate by maximum."""
    if weight.accumulator is not None:
        gradient = tf.maximum(gradient, get_replica_variable(weight.accumulator))
        accumulated = tf.where(decision.is_update_step, tf.zeros_like(gradient), gradient)
        assign_if(decision.is_accepted, weight.accumulator, accumulated)
    assign_if(decision.get_update_condition(), weight.variable, gradient)


def _apply_constraint(condition: tf.Tensor | None, weight: WeightState) -> None:
    if tf.executing_eagerly() and condition is not None and not condition:
        return
    assign_if(condition, weight.variable, weight.variable.constraint(weight.variable))
    for spec in weight.rule.slots:
        if spec.holds_weight_values:
            slot = get_replica_variable(weight.slots[spec.name])
            assign_if(condition, slot, apply_constraint(weight.variable, slot.value()))
