"""The default implementation of each hook during a fallback step."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_opt._compat.hooks import GradientPairs
from keras_opt._compat.variables import Variable, assign_if, get_replica_variable, unwrap_variable
from keras_opt._config.weight_options import OPTION_COLUMNS
from keras_opt._state.master_weights import reconcile_master_weight
from keras_opt._state.weight_state import WeightState
from keras_opt._step.fallback.decision import (
    FallbackDecision,
    compute_clip_factors,
    compute_global_clip_factors,
)
from keras_opt._step.fallback.hyperparameter_proxy import HyperparameterProxy
from keras_opt._step.gradient_math import compute_norm, multiply_by_scalar
from keras_opt._step.inputs import ClipMode, StepInputs
from keras_opt._step.rule_backend import has_accumulated_gradient
from tf_ops.step import (
    ADAM,
    ADAMAX,
    LAMB,
    MUON,
    NADAM,
    SCHEDULE_FREE_ADAMW,
    Number,
    RuleSpec,
    as_float64,
    replace_zero_epsilon,
)

# These rules add `epsilon` to a square root.
_RULES_WITH_ROOT_EPSILON = ADAM, LAMB, MUON, NADAM, SCHEDULE_FREE_ADAMW


def get_update_target(weight: WeightState) -> Variable:
    """Returns the variable that the hooks update: the master if there is one."""
    return weight.variable if weight.master is None else weight.master


def add_accumulators(
    gradients: Sequence[tf.Tensor], weights: Sequence[WeightState]
) -> list[tf.Tensor]:
    return [
        g if weight.accumulator is None else g + get_replica_variable(weight.accumulator)
        for g, weight in zip(gradients, weights, strict=True)
    ]


def _get_nonzero_epsilon(epsilon: Number, rule: RuleSpec, dtype: str) -> Number:
    """Returns the `epsilon` that Keras's `update_step` for `rule` needs to match the kernels."""
    return replace_zero_epsilon(
        epsilon,
        tf.as_dtype(dtype),
        is_added_to_root=rule in _RULES_WITH_ROOT_EPSILON,
        # Keras multiplies Adamax's denominator by `1 - beta_1**t`, which must not underflow.
        replacement_scale=2**24 if rule == ADAMAX else 1,
    )


class HookDefaults:
    """Implements the stages of Keras's step with this package's semantics.

    Each public method runs when the `StepHooks` method of the same name is not overridden, or when
    the override calls `super()`, so the parameters have Keras's names. The rule itself is left to
    the optimizer's `update_step`.
    """

    def __init__(
        self, inputs: StepInputs, decision: FallbackDecision, idle_weights: Sequence[WeightState]
    ) -> None:
        self._inputs, self._decision, self._idle_weights = inputs, decision, idle_weights
        # The weights of the gradients that `clip_gradients` receives.
        self._weights = [weight for weight in inputs.weights if not weight.is_overwritten]
        self._hooks, self._store = inputs.hooks, inputs.store

    def apply_gradients(
        self, grads: Sequence[tf.Tensor], trainable_variables: Sequence[Variable]
    ) -> None:
        hooks, decision = self._hooks, self._decision
        # An override may have reordered or filtered the variables.
        weights = [self._store.find_weight(v) for v in trainable_variables]
        self._weights = [*weights, *self._idle_weights]

        def apply_rule(gradients: Sequence[tf.Tensor], variables: Sequence[Variable]) -> None:
            if decision.schedule_free is not None:
                for variable in variables:
                    weight = self._store.find_weight(variable)
                    scale = self._read_option(weight, "learning_rate_scale")
                    decision.schedule_free.prepare_weight(
                        weight, get_replica_variable(variable), scale
                    )
            hooks.apply_weight_decay(variables)
            hooks.update_weights(gradients, variables)

        def update() -> None:
            sums = add_accumulators(grads, weights)
            sums += [get_replica_variable(x.accumulator).value() for x in self._idle_weights]
            means = [multiply_by_scalar(g, 1 / decision.accumulation_steps) for g in sums]
            gradients = [
                self._add_coupled_decay(gradient, weight)
                for gradient, weight in zip(hooks.clip_gradients(means), self._weights, strict=True)
            ]
            apply_rule(gradients[: len(weights)], trainable_variables)
            for gradient, weight in zip(gradients[len(weights) :], self._idle_weights, strict=True):
                apply_one = functools.partial(apply_rule, [gradient], [get_update_target(weight)])
                tf.cond(has_accumulated_gradient(weight), apply_one, lambda: None)
            if decision.is_update_step is not None:
                hooks.reset_accumulators()

        def accumulate() -> None:
            hooks.accumulate_gradients(grads, [weight.accumulator for weight in weights])

        if decision.is_update_step is None:
            update()
        else:
            tf.cond(decision.is_update_step, update, accumulate)
        if self._inputs.use_ema:
            all_targets = [get_update_target(weight) for weight in self._store.weights]
            hooks.update_averages(all_targets)
            if decision.overwrites_with_average is not None:
                hooks.maybe_overwrite_with_averages(all_targets)

    def accumulate_gradients(
        self, grads: Sequence[tf.Tensor], acc_grads: Sequence[Variable]
    ) -> None:
        for gradient, accumulator in zip(grads, acc_grads, strict=True):
            get_replica_variable(accumulator).assign_add(gradient)

    def reset_accumulators(self) -> None:
        for weight in self._store.weights:
            if not weight.is_overwritten:
                assign_if(None, weight.accumulator, tf.zeros(weight.variable.shape))

    def clip_gradients(self, grads: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        inputs = self._inputs
        match inputs.clip_mode:
            case ClipMode.NORM:
                return [self._hooks.clip_by_norm(g) for g in grads]
            case ClipMode.GLOBAL_NORM:
                norms = tf.stack([compute_norm(g) for g in grads])
                factors = tf.unstack(
                    compute_global_clip_factors(self._weights, inputs.option_table, norms)
                )
                return [multiply_by_scalar(g, f) for g, f in zip(grads, factors, strict=True)]
            case ClipMode.VALUE:
                threshold = as_float64(inputs.hyperparameters["clipvalue"])
                bounds = [tf.cast(threshold, g.dtype) for g in grads]
                return [
                    tf.where(threshold > 0, tf.clip_by_value(g, -bound, bound), g)
                    for g, bound in zip(grads, bounds, strict=True)
                ]
        return list(grads)

    def clip_by_norm(self, values: tf.Tensor, axes: Sequence[int] | None = None) -> tf.Tensor:
        threshold = self._inputs.hyperparameters["clipnorm"]
        if axes is not None:
            return tf.clip_by_norm(values, tf.cast(as_float64(threshold), values.dtype), axes)
        return multiply_by_scalar(values, compute_clip_factors(compute_norm(values), threshold))

    def apply_weight_decay(self, variables: Sequence[Variable]) -> None:
        inputs = self._inputs
        for variable in variables:
            weight = self._store.find_weight(variable)
            has_decay = weight.options.get("weight_decay") is not None
            if has_decay and self._hooks.uses_weight_decay(variable):
                rate = inputs.learning_rate * self._read_option(weight, "learning_rate_scale")
                decay = rate * self._read_option(weight, "weight_decay")
                target = get_replica_variable(variable)
                if (schedule_free := self._decision.schedule_free) is None:
                    target.assign_sub(multiply_by_scalar(target, decay))
                else:
                    schedule_free.apply_weight_decay(weight, target, decay)

    def update_weights(
        self,
        grads: Sequence[tf.Tensor],
        trainable_variables: Sequence[Variable],
        learning_rate: Variable | tf.Tensor,
    ) -> None:
        for name, value in self._decision.scalar_updates.items():
            assign_if(None, self._store.scalars[name], value)
        targets = map(unwrap_variable, trainable_variables)
        self._hooks.update_pairs(list(zip(grads, targets, strict=True)), learning_rate)

    def update_pairs(
        self,
        distribution: tf.distribute.Strategy,
        grads_and_vars: GradientPairs,
        learning_rate: Variable | tf.Tensor,
    ) -> None:
        for gradient, variable in grads_and_vars:
            weight, target = self._store.find_weight(variable), get_replica_variable(variable)
            with self._hooks.patch_attributes(self._create_proxies(target.dtype.name)):
                if weight.options.is_overridden("learning_rate_scale"):
                    scale = tf.cast(self._read_option(weight, "learning_rate_scale"), target.dtype)
                    rate = tf.cast(learning_rate, target.dtype)
                    self._apply_scaled_update(gradient, target, rate, scale)
                else:
                    self._hooks.update_weight(gradient, target, learning_rate)

    def update_averages(self, trainable_variables: Sequence[Variable]) -> None:
        momentum = self._decision.average_momentum
        has_average = get_replica_variable(self._inputs.statistics.has_average) > 0
        for variable in trainable_variables:
            weight = self._store.find_weight(variable)
            if weight.average is None:
                continue
            old = reconcile_master_weight(
                get_replica_variable(weight.average), weight.average_master
            )
            value = get_replica_variable(variable)
            new = multiply_by_scalar(old, momentum) + multiply_by_scalar(value, 1 - momentum)
            new = tf.where(has_average | tf.not_equal(old, 0), new, value)
            for _, average in weight.get_average_pairs():
                assign_if(None, average, new)

    def maybe_overwrite_with_averages(self, trainable_variables: Sequence[Variable]) -> None:
        tf.cond(
            self._decision.overwrites_with_average,
            lambda: self._hooks.overwrite_with_averages(trainable_variables),
            lambda: None,
        )

    def _read_option(self, weight: WeightState, name: str) -> tf.Tensor:
        return self._inputs.option_table[weight.index, OPTION_COLUMNS[name]]

    def _add_coupled_decay(self, gradient: tf.Tensor, weight: WeightState) -> tf.Tensor:
        if not any(map(weight.options.is_overridden, ("l2", "coupled_decay"))):
            return gradient
        value = get_replica_variable(get_update_target(weight))
        return gradient + multiply_by_scalar(value, self._read_option(weight, "coupled_decay"))

    def _apply_scaled_update(
        self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor, scale: tf.Tensor
    ) -> None:
        """Applies `learning_rate_scale`. With 0 the weight is not updated, but its slots are."""
        old = variable.read_value()
        is_frozen = tf.equal(scale, 0)
        if self._inputs.spec.velocity_includes_learning_rate:
            self._hooks.update_weight(gradient, variable, rate)
            new = old + scale * (variable - old)
        else:
            # A slot that holds weight values must stay with the frozen weight.
            moves_slots = any(slot.holds_weight_values for slot in self._inputs.spec.rule.slots)
            scaled_rate = rate * scale if moves_slots else tf.where(is_frozen, rate, rate * scale)
            self._hooks.update_weight(gradient, variable, scaled_rate)
            new = variable.read_value()
        variable.assign(tf.where(is_frozen, old, new))

    def _create_proxies(self, dtype: str) -> dict[str, HyperparameterProxy | float]:
        """Returns a proxy for each of the rule's hyperparameters that is a tensor in this step.

        The result also replaces an `epsilon` of zero.
        """
        inputs = self._inputs
        values = {name: inputs.hyperparameters[name] for name in inputs.spec.rule_hyperparameters}
        proxies: dict[str, HyperparameterProxy | float] = {}
        if "epsilon" in values:
            epsilon = _get_nonzero_epsilon(values["epsilon"], inputs.spec.rule, dtype)
            values["epsilon"] = proxies["epsilon"] = epsilon
        for name, tensor in values.items():
            if tf.is_tensor(tensor):
                source = inputs.hyperparameter_sources[name]
                # A dynamic hyperparameter counts as enabled in comparisons.
                value = source if isinstance(source, float | int) else 1.0
                constant_names = inputs.guard.constant_names
                proxies[name] = HyperparameterProxy(value, tensor, dtype, {name}, constant_names)
        return proxies
