"""The schedule of a dynamic loss scale."""

import dataclasses
from collections.abc import Mapping

import keras
import tensorflow as tf

from keras_opt._compat.variables import assign_if, get_replica_variable
from keras_opt._config.constraints import POSITIVE_INTEGER, Constraint
from keras_opt._config.hyperparameters import Hyperparameters, HyperparameterSources
from keras_opt._step.gradient_form import get_gradient_form
from tf_ops.step import KernelDecision, LossScaleOperands, Number, as_float64

_MAX_SCALE = 2.0**127
# Below 1 the scale doubles at least this often, as in the Decide kernel.
_GROWTH_STEPS_BELOW_ONE = 4
SCALE_CONSTRAINT = Constraint("in [2**-126, 2**127]", lambda x: 2.0**-126 <= x <= _MAX_SCALE)
# The order is that of `LossScaleHyperparameter`.
LOSS_SCALE_HYPERPARAMETERS = {
    "dynamic_growth_steps": POSITIVE_INTEGER,
    "min_scale": SCALE_CONSTRAINT,
}


def _clamp_scale(scale: tf.Tensor, hyperparameters: Mapping[str, Number]) -> tf.Tensor:
    min_scale = tf.cast(as_float64(hyperparameters["min_scale"]), tf.float32)
    return tf.clip_by_value(scale, min_scale, _MAX_SCALE)


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A loss scale that halves on overflow, and doubles after a run of finite steps.

    Attributes:
        scale: The current scale.
        finite_step_counter: The number of consecutive finite steps since the scale last changed.
        hyperparameters: Reads `sources`.
        sources: The values of the `LOSS_SCALE_HYPERPARAMETERS`.
    """

    scale: keras.Variable
    finite_step_counter: keras.Variable
    hyperparameters: Hyperparameters
    sources: HyperparameterSources

    def read_scale(self) -> tf.Tensor:
        """Returns the scale of the gradients, which is 1 if the caller has unscaled them.

        It is clamped, because a file from stock Keras may hold 0 or infinity.
        """
        if get_gradient_form().is_unscaled:
            return tf.ones([])
        scale = get_replica_variable(self.scale).value()
        return _clamp_scale(scale, self.hyperparameters.read(self.sources))

    def update_scale(self, is_finite: tf.Tensor, condition: tf.Tensor | None = None) -> None:
        hyperparameters = self.hyperparameters.read(self.sources)
        step_count = get_replica_variable(self.finite_step_counter) + 1
        scale = _clamp_scale(get_replica_variable(self.scale).value(), hyperparameters)
        is_growth_step = as_float64(step_count) >= hyperparameters["dynamic_growth_steps"]
        is_growth_step |= (scale < 1) & (step_count >= _GROWTH_STEPS_BELOW_ONE)
        factor = tf.where(is_finite, tf.where(is_growth_step, 2.0, 1.0), 0.5)
        assign_if(condition, self.scale, _clamp_scale(scale * factor, hyperparameters))
        step_count *= tf.cast(is_finite & ~is_growth_step, step_count.dtype)
        assign_if(condition, self.finite_step_counter, step_count)

    def read_operands(self) -> LossScaleOperands:
        """Returns this replica's state for the Decide kernel, which replaces `update_scale`."""
        if get_gradient_form().is_unscaled:
            hyperparameters = tf.ones([len(LOSS_SCALE_HYPERPARAMETERS)], tf.float64)
            return LossScaleOperands(hyperparameters, tf.ones([]), tf.zeros([], tf.int64))
        _, hyperparameter_vector = self.hyperparameters.read_with_vector(self.sources)
        return LossScaleOperands(
            hyperparameter_vector,
            get_replica_variable(self.scale).value(),
            get_replica_variable(self.finite_step_counter).value(),
        )

    def commit_decision(self, decision: KernelDecision) -> None:
        """Stores the state that the Decide kernel computed."""
        if get_gradient_form().is_unscaled:
            # The kernel has seen a scale of 1.
            self.update_scale(decision.call_increment > 0)
            return
        assign_if(None, self.scale, decision.loss_scale)
        assign_if(None, self.finite_step_counter, decision.finite_step_count)
