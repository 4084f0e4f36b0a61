"""The order of a step: reduce, measure, decide, update, commit."""

from collections.abc import Sequence

import tensorflow as tf

from keras_opt._compat.distribute import is_updating_replica
from keras_opt._compat.variables import Variable
from keras_opt._state.weight_state import WeightState
from keras_opt._step.backend import StepBackend, StepDecision
from keras_opt._step.fallback.backend import FallbackBackend
from keras_opt._step.fused import FusedBackend
from keras_opt._step.inputs import RawGradient, StepInputs
from keras_opt._step.reduction import reduce_gradients
from keras_opt._step.rule_backend import RuleBackend


def run_step(
    inputs: StepInputs,
    gradients: Sequence[RawGradient],
    variables: Sequence[Variable],
    is_reduced: bool,
) -> None:
    """Runs a fused optimizer's step on this replica.

    Args:
        inputs: The optimizer's values and state.
        gradients: One gradient for each of `inputs.weights`.
        variables: The same weights, as the objects that were passed to `apply`.
        is_reduced: Whether `gradients` are already summed across replicas.
    """
    reduced = reduce_gradients(inputs, gradients, variables, is_reduced)
    if is_updating_replica(inputs.weights[0].variable):
        backend_class = _select_backend(inputs)
        inputs.guard.record_step()
        run_stages(backend_class(inputs, reduced))


def run_stages[Decision: StepDecision](backend: StepBackend[Decision]) -> None:
    """Runs the stages that follow the reduction."""
    decision = backend.decide(backend.measure())
    result = backend.update(decision)
    with tf.control_dependencies(result.dependencies):
        backend.commit(decision, result)


def validate_fallback_support(label: str, weights: Sequence[WeightState], reason: str) -> None:
    """Raises a ValueError if `weights` need the kernels, which cannot run because of `reason`."""
    for name, is_used in (
        ("lazy", any(weight.is_lazy for weight in weights)),
        ("rowwise", any(weight.rule.is_rowwise for weight in weights)),
        ("state_dtype", any(weight.state_dtype for weight in weights)),
        *(
            (f"master_weight_bits={bits}", any(x.master_weight_bits == bits for x in weights))
            for bits in (24, 16)
        ),
    ):
        if is_used:
            raise ValueError(f"{label} needs the fused kernels for `{name}`, but {reason}.")


def _select_backend(inputs: StepInputs) -> type[RuleBackend]:
    """Returns the fused backend, unless a hook is overridden or a weight has no kernels."""
    hooks = inputs.hooks.find_overridden()
    if hooks and not tf.executing_eagerly():
        _record_constant_names(inputs, hooks)
    reasons = inputs.store.list_fallback_reasons(hooks)
    if not reasons:
        return FusedBackend
    validate_fallback_support(inputs.optimizer_label, inputs.weights, reasons[0])
    inputs.warnings.warn(
        f"{inputs.optimizer_label} runs in plain TensorFlow, at about the speed of stock Keras, "
        f"because {' and '.join(reasons)}.",
        key="fallback",
    )
    return FallbackBackend


def _record_constant_names(inputs: StepInputs, hooks: Sequence[str]) -> None:
    """Tells the guard which hyperparameters the overrides of `hooks` read as Python numbers."""
    for hook in hooks:
        names = inputs.hooks.find_mentioned_attributes(hook) & inputs.spec.hyperparameters.keys()
        if hook == "update_step":
            # It reads the rule's own hyperparameters through proxies, which follow assignments.
            names -= inputs.spec.rule_hyperparameters.keys()
        inputs.guard.constant_names.update(names)
