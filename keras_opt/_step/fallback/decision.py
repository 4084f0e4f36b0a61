"""The equivalent of the Decide kernel in TensorFlow's own ops."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_opt._compat.variables import assign_if
from keras_opt._config.weight_options import OPTION_COLUMNS
from keras_opt._state.schedule_free import SQUARED_RATE_SUM
from keras_opt._state.slot_store import MOMENTUM_PRODUCT
from keras_opt._state.weight_state import WeightState
from keras_opt._step.backend import Measurement, StepDecision, combine_conditions
from keras_opt._step.fallback.schedule_free import ScheduleFreeDecision, decide_schedule_free
from keras_opt._step.gradient_math import compute_norm
from keras_opt._step.inputs import ClipMode, StepInputs
from tf_ops.step import Number, as_float64, get_compute_dtype


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class FallbackDecision(StepDecision):
    """The scalars that the default hooks use, in float64.

    Attributes:
        accumulation_steps: The number of calls in each update.
        accumulated_count: The number of calls in the current update so far, including this one.
        average_momentum: The decay rate of the moving averages, which is 0 in the first update.
        overwrites_with_average: Whether the averages replace the weights. Here `None` means never.
        scalar_updates: The value of each of `SlotStore.scalars` after an update.
        schedule_free: The scalars of that rule, or `None` for any other.
    """

    accumulation_steps: Number
    accumulated_count: Number
    average_momentum: Number
    overwrites_with_average: tf.Tensor | None
    scalar_updates: Mapping[str, tf.Tensor]
    schedule_free: ScheduleFreeDecision | None


def decide_step(
    inputs: StepInputs, weights: Sequence[WeightState], measurement: Measurement
) -> FallbackDecision:
    """Returns the decision, given a `measurement` with one norm for each of `weights`."""
    hyperparameters = inputs.hyperparameters
    call_count = update_count = tf.cast(inputs.call_count, tf.float64)
    accumulation_steps: Number = 1.0
    accumulated_count: Number = 1.0
    is_update_step = None
    if inputs.uses_accumulation:
        accumulation_steps = hyperparameters["gradient_accumulation_steps"]
        accumulated_count = call_count % accumulation_steps + 1
        is_update_step = tf.equal(accumulated_count, accumulation_steps)
        update_count = call_count // accumulation_steps
    if "iterations" in inputs.hooks.find_overridden():
        update_count = as_float64(inputs.hooks.get_iterations())
    update_number = update_count + 1

    average_momentum: Number = 0.0
    overwrites_with_average = None
    if inputs.use_ema:
        average_momentum = tf.cast(update_count > 0, tf.float64) * hyperparameters["ema_momentum"]
        if inputs.hyperparameter_sources["ema_overwrite_frequency"]:
            frequency = hyperparameters["ema_overwrite_frequency"]
            overwrites_with_average = tf.equal(update_number % frequency, 0)

    is_accepted = measurement.is_finite
    if inputs.may_skip and weights and measurement.norms is not None:
        is_safe = _check_norms(inputs, weights, measurement.norms / accumulation_steps)
        is_accepted = combine_conditions(is_accepted, is_safe)

    scalar_updates = {}
    if (product := inputs.store.scalars.get(MOMENTUM_PRODUCT)) is not None:
        momentum = hyperparameters["beta_1"] * (1 - 0.5 * as_float64(0.96) ** update_number)
        scalar_updates[MOMENTUM_PRODUCT] = as_float64(product) * momentum
    schedule_free = None
    if SQUARED_RATE_SUM in inputs.store.scalars:
        schedule_free = decide_schedule_free(inputs, update_number)
        scalar_updates[SQUARED_RATE_SUM] = schedule_free.squared_rate_sum

    return FallbackDecision(
        measurement=measurement,
        is_accepted=is_accepted,
        is_update_step=is_update_step,
        accumulation_steps=accumulation_steps,
        accumulated_count=accumulated_count,
        average_momentum=average_momentum,
        overwrites_with_average=overwrites_with_average,
        scalar_updates=scalar_updates,
        schedule_free=schedule_free,
    )


def _check_norms(inputs: StepInputs, weights: Sequence[WeightState], norms: tf.Tensor) -> tf.Tensor:
    """Returns whether the gradients are finite, and after clipping so are the rule's squares."""
    is_finite = tf.reduce_all(tf.math.is_finite(norms))
    if not inputs.spec.rule.squares_gradient:
        return is_finite
    match inputs.clip_mode:
        case ClipMode.NORM:
            norms *= compute_clip_factors(norms, inputs.hyperparameters["clipnorm"])
        case ClipMode.GLOBAL_NORM:
            norms *= compute_global_clip_factors(weights, inputs.option_table, norms)
        case ClipMode.VALUE:
            # An element is no larger than the threshold, or than the norm.
            norms *= compute_clip_factors(norms, inputs.hyperparameters["clipvalue"])
    dtypes = [
        get_compute_dtype(tf.as_dtype(weight.variable.dtype).real_dtype) for weight in weights
    ]
    return is_finite & tf.reduce_all(norms <= np.array([math.sqrt(x.max) for x in dtypes]))


def compute_clip_factors(norms: tf.Tensor, threshold: Number) -> tf.Tensor:
    """Returns `min(1, threshold / norms)`. As in Keras, a `threshold` of 0 disables clipping."""
    is_unclipped = (norms <= threshold) | (threshold == 0)
    # Neither operand of the division is zero, which `enable_check_numerics` would report.
    one = tf.ones([], tf.float64)
    return tf.where(is_unclipped, one, threshold / tf.where(is_unclipped, one, norms))


def compute_global_clip_factors(
    weights: Sequence[WeightState], option_table: tf.Tensor, norms: tf.Tensor
) -> tf.Tensor:
    """Returns the `global_clipnorm` factor of each weight, given the norm of each gradient."""
    cells = np.array([(weight.index, OPTION_COLUMNS["global_clipnorm"]) for weight in weights])
    thresholds = tf.gather_nd(option_table, cells)
    is_covered = tf.not_equal(thresholds, 0)
    global_norm = compute_norm(tf.where(is_covered, norms, tf.zeros_like(norms)))
    # As in Keras, a global norm that is not finite turns the factors into NaN.
    factors = compute_clip_factors(global_norm, thresholds) + (global_norm - global_norm)
    return tf.where(is_covered, factors, tf.ones_like(factors))


def advance_counters(
    inputs: StepInputs, decision: FallbackDecision, global_norm: tf.Tensor
) -> None:
    """Records the step's statistics, and advances the call counter and the loss scale."""
    is_accepted, counter = decision.is_accepted, inputs.call_counter
    if decision.is_update_step is not None:
        global_norm /= decision.accumulated_count
    inputs.statistics.record_step(global_norm, is_accepted)
    increment = 1 if is_accepted is None else tf.cast(is_accepted, counter.dtype)
    counter.assign_add(increment, read_value=False)
    if inputs.use_ema:
        assign_if(is_accepted, inputs.statistics.has_average, 1)
    if inputs.loss_scale is not None:
        inputs.loss_scale.update_scale(is_accepted)
