"""The step on the C++ kernels: Measure if the decision depends on it, Decide, and then Apply."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import tensorflow as tf

from keras_opt._compat.variables import Variable, assign_if, get_replica_variable, unwrap_variable
from keras_opt._config.embedding_tables import is_embedding_table
from keras_opt._state.weight_state import WeightState
from keras_opt._step.backend import Measurement, StepDecision, UpdateResult
from keras_opt._step.fused_plan import FusedPlan, GradientKind, create_plan
from keras_opt._step.inputs import ClipMode, StepInputs
from keras_opt._step.rule_backend import RuleBackend, compute_unscale_factor
from tf_ops import step


def _get_dense_gradient_reason(weight: WeightState) -> str:
    if getattr(weight.variable, "regularizer", None) is not None:
        return "its regularizer reads every row. Use `set_weight_options(l2=...)` instead"
    if "lora" in weight.variable.name:
        return "LoRA multiplies the whole table"
    return (
        "an op reads the whole table or a slice of it, as tied weights, `table[a:b]`, a "
        "regularizer or LoRA do. Only a lookup such as `tf.gather(table, ids)` gives a sparse one"
    )


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class FusedDecision(StepDecision):
    """The outputs of the Decide kernel. The conditions are `None` unless `update` uses them."""

    outputs: step.KernelDecision


class FusedBackend(RuleBackend[FusedDecision]):
    """Runs the kernels of `tf_ops.step`."""

    def __init__(self, inputs: StepInputs, gradients: Sequence[step.Gradient]) -> None:
        super().__init__(inputs, gradients)
        weights, gradients = self._weights, self._gradients
        self._placeholder_indices: list[int] = []
        self._may_skip = inputs.may_skip
        self._needs_norms = (
            self._may_skip
            or bool(self._idle_weights)
            or inputs.clip_mode
            in (
                ClipMode.NORM,
                ClipMode.GLOBAL_NORM,
            )
        )
        kinds = list(map(self._get_kind, weights, gradients, strict=True))
        key = self._get_plan_key(weights, kinds)
        if self._idle_weights or not inputs.plans.has_capacity_for(key):
            weights, gradients = self._add_placeholders()
            kinds = list(map(self._get_kind, weights, gradients, strict=True))
            key = self._get_plan_key(weights, kinds)
        self._kernel_gradients: Sequence[step.KernelGradient] = gradients
        if any(kinds):
            variables = [get_replica_variable(weight.variable) for weight in weights]
            paths = [weight.path for weight in weights]
            self._kernel_gradients = step.coalesce_gradients(gradients, variables, paths)
        self._plan = inputs.plans.get_or_create(
            key,
            functools.partial(self._create_plan, weights, kinds),
        )

    def _get_plan_key(self, weights: Sequence[WeightState], kinds: list[GradientKind]) -> Hashable:
        replica_device = get_replica_variable(self._inputs.weights[0].variable).device
        indices = tuple([weight.index for weight in weights])
        return indices, tuple(kinds), self._needs_norms, replica_device

    def _create_plan(self, weights: Sequence[WeightState], kinds: list[GradientKind]) -> FusedPlan:
        for index, (weight, kind) in enumerate(zip(weights, kinds, strict=True)):
            if weight.is_lazy and not kind and index not in self._placeholder_indices:
                self._warn_about_dense_gradient(weight)
        return create_plan(
            self._inputs.store,
            weights,
            self._kernel_gradients,
            kinds,
            measures_in_apply=not self._needs_norms,
        )

    def _get_kind(self, weight: WeightState, gradient: step.Gradient) -> GradientKind:
        if not isinstance(gradient, tf.IndexedSlices):
            return GradientKind.DENSE
        self._inputs.plans.sparse_indices.add(weight.index)
        is_lazy = weight.is_lazy or self._can_skip_untouched_rows(weight)
        return GradientKind.LAZY if is_lazy else GradientKind.SPARSE

    def _add_placeholders(self) -> tuple[list[WeightState], list[step.Gradient]]:
        """Returns all weights in the order of `build`, with zeros for each missing gradient."""
        pairs: list[tuple[WeightState, step.Gradient | None]]
        pairs = list(zip(self._weights, self._gradients, strict=True))
        pairs += [(weight, None) for weight in self._inputs.store.list_other_weights(self._weights)]
        pairs.sort(key=lambda pair: pair[0].index)
        self._placeholder_indices = [i for i, (_, gradient) in enumerate(pairs) if gradient is None]
        gradients = [self._create_placeholder(x) if g is None else g for x, g in pairs]
        return [weight for weight, _ in pairs], gradients

    def _create_placeholder(self, weight: WeightState) -> step.Gradient:
        variable = unwrap_variable(weight.variable)
        is_table = weight.is_lazy and is_embedding_table(weight.variable)
        if is_table or weight.index in self._inputs.plans.sparse_indices:
            values = tf.zeros([0, *variable.shape[1:]], variable.dtype)
            return tf.IndexedSlices(values, tf.zeros([0], tf.int64))
        return tf.zeros(variable.shape, variable.dtype)

    def _can_skip_untouched_rows(self, weight: WeightState) -> bool:
        """Returns whether the dense update would leave a row without a gradient unchanged."""
        options = weight.options
        return (
            # A factored rule updates the moments of all rows in a pass of its own.
            (self._inputs.is_zero_gradient_no_op or weight.rule.is_factored)
            and options.get("weight_decay") is None
            and not options.get("l2")
            and not options.get("coupled_decay")
            and weight.accumulator is None
            and weight.average is None
            # Row slots have full precision, whatever the `state_dtype`.
            and (weight.state_dtype is None or weight.rule.is_rowwise)
        )

    def _warn_about_dense_gradient(self, weight: WeightState) -> None:
        """Warns once for an embedding table, or for a weight that was made lazy explicitly."""
        if weight.options.is_overridden("lazy") or is_embedding_table(weight.variable):
            self._inputs.warnings.warn(
                f"'{weight.path}' is set to `lazy`, but gets the dense update: its gradient is "
                f"dense, because {_get_dense_gradient_reason(weight)}.",
                key=f"dense_gradient_{weight.index}",
            )

    def _measure_gradients(self) -> Measurement:
        kernels, gradients, norms = self._plan.kernels, self._kernel_gradients, None
        if self._needs_norms and gradients:
            # An accumulator holds unscaled values. Otherwise Decide unscales the norms.
            unscale = (
                compute_unscale_factor(self._inputs) if self._inputs.uses_accumulation else 1.0
            )
            norms = kernels.measure(gradients, unscale)
        return Measurement(norms, are_indices_valid=kernels.check_indices(gradients))

    def decide(self, measurement: Measurement) -> FusedDecision:
        outputs = step.decide(self._create_decision_operands(measurement))
        is_accepted = is_update_step = None
        if self._needs_conditions():
            is_accepted = outputs.call_increment > 0
            if self._inputs.uses_accumulation:
                action = outputs.scalars[int(step.Scalar.ACTION)]
                is_update_step = tf.equal(action, float(step.Action.UPDATE))
        return FusedDecision(
            measurement=measurement,
            is_accepted=is_accepted,
            is_update_step=is_update_step,
            outputs=outputs,
        )

    def _create_decision_operands(self, measurement: Measurement) -> step.DecisionOperands:
        inputs, flag, entries = self._inputs, step.DecisionFlag, self._plan.decision_entries
        if self._placeholder_indices:
            entries = entries.copy()
            entries[self._placeholder_indices, 1] |= step.DecisionEntryFlag.IS_PLACEHOLDER
        loss_scale, rule_state = inputs.loss_scale, _get_rule_state(inputs)
        return step.DecisionOperands(
            rule=inputs.spec.rule,
            rule_flags=inputs.rule_flags,
            flags=flag.SKIPS_NONFINITE * self._may_skip
            + flag.CLIPS_BY_GLOBAL_NORM * (inputs.clip_mode is ClipMode.GLOBAL_NORM)
            + flag.UNSCALES_NORMS * (not inputs.uses_accumulation),
            hyperparameters=inputs.hyperparameter_vector,
            options=inputs.option_table,
            entries=entries,
            learning_rate=inputs.learning_rate,
            call_count=inputs.call_count,
            norms=measurement.norms,
            loss_scale=None if loss_scale is None else loss_scale.read_operands(),
            has_average=_read(inputs.statistics.has_average) if inputs.use_ema else None,
            rule_state=None if rule_state is None else _read(rule_state),
            are_overwrites_finite=measurement.is_finite,
            are_indices_valid=measurement.are_indices_valid,
        )

    def _apply_rule(self, decision: FusedDecision) -> UpdateResult:
        outputs = decision.outputs
        has_factors = self._needs_norms or bool(self._placeholder_indices)
        result = self._plan.kernels.apply(
            self._kernel_gradients,
            outputs.scalars,
            self._inputs.option_table,
            outputs.clip_factors if has_factors and self._kernel_gradients else None,
        )
        global_norm = None if result.norms is None else step.compute_norm(result.norms)
        return UpdateResult(result.outputs, global_norm)

    def commit(self, decision: FusedDecision, result: UpdateResult) -> None:
        inputs, outputs, statistics = self._inputs, decision.outputs, self._inputs.statistics
        grad_norm = outputs.grad_norm if result.global_norm is None else result.global_norm
        if result.global_norm is not None and inputs.uses_accumulation:
            steps = inputs.hyperparameters["gradient_accumulation_steps"]
            grad_norm /= step.as_float64(inputs.call_count) % steps + 1
        assign_if(None, statistics.grad_norm, grad_norm)
        inputs.call_counter.assign_add(outputs.call_increment, read_value=False)
        if self._may_skip or decision.measurement.are_indices_valid is not None:
            skipped_steps = get_replica_variable(statistics.skipped_steps)
            skipped_steps.assign_add(outputs.skip_increment, read_value=False)
        if inputs.use_ema:
            assign_if(None, statistics.has_average, outputs.has_average)
        if (rule_state := _get_rule_state(inputs)) is not None:
            assign_if(None, rule_state, outputs.rule_state)
        if inputs.loss_scale is not None:
            inputs.loss_scale.commit_decision(outputs)


def _get_rule_state(inputs: StepInputs) -> Variable | None:
    """Returns the scalar that the rule keeps between updates. A rule has at most one."""
    return next(iter(inputs.store.scalars.values()), None)


def _read(variable: Variable) -> tf.Tensor:
    return get_replica_variable(variable).value()
