"""Validates each replica's gradients, and sums them across replicas."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_opt._compat.distribute import get_replica_count, is_in_replica_context
from keras_opt._compat.variables import (
    Variable,
    get_replica_variable,
    is_mirrored,
    unwrap_variable,
)
from keras_opt._step.gradient_form import get_gradient_form
from keras_opt._step.inputs import RawGradient, StepInputs
from tf_ops.step import Gradient, get_compute_dtype, has_signature, validate_gradient

_COMMUNICATION_OPTIONS = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=32 << 20)


def run_on_replicas(
    function: Callable[[Sequence[RawGradient], bool], None],
    gradients: Sequence[RawGradient],
    variable: Variable,
) -> None:
    """Calls `function(gradients, is_reduced)` in the replica context of `variable`."""
    if is_mirrored(variable) and not is_in_replica_context():
        # As in Keras, gradients that do not come from a replica are already summed.
        unwrap_variable(variable).distribute_strategy.run(function, (gradients, True))
    else:
        function(gradients, False)


def reduce_gradients(
    inputs: StepInputs,
    gradients: Sequence[RawGradient],
    variables: Sequence[Variable],
    is_reduced: bool,
) -> list[Gradient]:
    """Validates `gradients` and, unless `is_reduced`, sums them through the optimizer's hook."""
    validated = [
        gradient
        if has_signature(gradient, weight.gradient_signature)
        else validate_gradient(
            gradient, get_replica_variable(weight.variable), weight.path, allow_complex=True
        )
        for gradient, weight in zip(gradients, inputs.weights, strict=True)
    ]
    if is_reduced:
        return validated
    pairs = inputs.hooks.sum_gradients(list(zip(validated, variables, strict=True)))
    return [gradient for gradient, _ in pairs]


def sum_across_replicas(gradients: Sequence[Gradient]) -> list[Gradient]:
    """All-reduces `gradients`, in float32 if they are half precision, which could overflow."""
    if get_replica_count() == 1 or not is_in_replica_context() or get_gradient_form().is_reduced:
        return list(gradients)
    # The reduction needs each tensor to have a device, which a function's arguments lack.
    results = [tf.identity(tf.cast(g, get_compute_dtype(g.dtype))) for g in gradients]
    # TensorFlow packs the tensors of one call together, so they need the same type and dtype.
    groups: dict[tuple[bool, tf.DType], list[int]] = {}
    for i, gradient in enumerate(results):
        groups.setdefault((isinstance(gradient, tf.IndexedSlices), gradient.dtype), []).append(i)
    context = tf.distribute.get_replica_context()
    for group in groups.values():
        sums = context.all_reduce("SUM", [results[i] for i in group], _COMMUNICATION_OPTIONS)
        for i, total in zip(group, sums, strict=True):
            results[i] = total
    return results
