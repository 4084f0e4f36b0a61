"""Updates weights whose rule has a matrix phase, in batches of equal shape.

Each batch takes three stages. ComputeDirections advances the momenta and stacks the directions,
TensorFlow's products orthogonalize the stack, and Apply steps along it with the rule SGD.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ops._runtime import cuda, dispatch
from tf_ops.step.abi import IDLE_CLIP_FACTOR, Action, Option, Scalar
from tf_ops.step.buckets import Bucket, create_buckets
from tf_ops.step.entries import Entry
from tf_ops.step.newton_schulz import NewtonSchulz
from tf_ops.step.plans import KernelCall, KernelGradient, UpdatePlan, plan_apply
from tf_ops.step.rules import SGD, MatrixShape, RuleSpec
from tf_ops.step.scalars import Operand, as_float64, get_compute_dtype

# These bound the scratch memory, which is a few times the size of a batch. A GPU needs large
# batches to be busy, and a CPU is fastest while one fits in its cache.
MAX_CPU_BATCH_ELEMENTS = 1 << 20
MAX_GPU_BATCH_ELEMENTS = 1 << 25


class _Batch(NamedTuple):
    """What follows the ComputeDirections call of one batch.

    Attributes:
        directions: The shape and dtype of the stacked directions.
        final_call: The Apply call that receives the orthogonalized stack as its only gradient.
        may_accumulate: Whether some calls only accumulate the gradients.
    """

    directions: tf.TensorSpec
    final_call: KernelCall
    may_accumulate: bool


def _split_into_batches(
    entries: Sequence[Entry], bucket: Bucket, shape: MatrixShape
) -> list[Bucket]:
    """Divides `bucket` into batches of one compute dtype and of nearly equal, bounded size."""
    is_on_gpu = cuda.may_be_gpu(entries[bucket[0]].weight.device)
    max_elements = MAX_GPU_BATCH_ELEMENTS if is_on_gpu else MAX_CPU_BATCH_ELEMENTS
    max_size = max(max_elements // math.prod(shape), 1)
    groups: dict[tf.DType, Bucket] = {}
    for index in bucket:
        groups.setdefault(get_compute_dtype(entries[index].weight.dtype), []).append(index)
    return [
        list(batch)
        for group in groups.values()
        for batch in itertools.batched(
            group, math.ceil(len(group) / math.ceil(len(group) / max_size)), strict=False
        )
    ]


def _plan_final_call(entries: Sequence[Entry], bucket: Bucket, shape: MatrixShape) -> KernelCall:
    members, slices = list(entries), []
    for position, index in enumerate(bucket):
        weight = entries[index].weight
        # A plan reads only whether a gradient is sparse, so the weight stands for a dense one.
        members[index] = dataclasses.replace(
            entries[index], gradient=weight, slots={}, accumulator=None, blocks_within_rows=False
        )
        slices += [0, weight.shape.rank, *weight.shape, position * math.prod(shape)]
    call = plan_apply(members, bucket, SGD, measures=False)
    return call._replace(attributes={**call.attributes, "gradient_slices": slices})


class MatrixUpdatePlan(UpdatePlan):
    """An `UpdatePlan` that also accepts rules with a `matrix_shape`.

    Args:
        entries: As for `UpdatePlan`.
        rules: The rule of each entry.
        newton_schulz: The orthogonalization.
        partitions: As for `UpdatePlan`.
        measures_in_apply: As for `UpdatePlan`.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        rules: Sequence[RuleSpec],
        newton_schulz: NewtonSchulz,
        *,
        partitions: Sequence[Sequence[int]],
        measures_in_apply: bool,
    ) -> None:
        self._newton_schulz = newton_schulz
        self._batches: dict[tuple[int, ...], _Batch] = {}
        super().__init__(entries, rules, partitions=partitions, measures_in_apply=measures_in_apply)

    def _plan_calls(
        self, entries: Sequence[Entry], indices: Bucket, rule: RuleSpec
    ) -> list[KernelCall]:
        if (shape := rule.matrix_shape) is None:
            return super()._plan_calls(entries, indices, rule)
        # The other entries update only their averages.
        calls = super()._plan_calls(
            entries, [i for i in indices if i >= self._gradient_count], rule
        )
        indices = [i for i in indices if i < self._gradient_count]
        members = list(entries)
        for index in indices:
            members[index] = dataclasses.replace(
                entries[index], average=None, average_master=None, lazy=False
            )
        for bucket in create_buckets(entries, indices, rule, limit_elements=False):
            for batch in _split_into_batches(entries, bucket, shape):
                first = entries[batch[0]]
                self._batches[tuple(batch)] = _Batch(
                    tf.TensorSpec(
                        [len(batch) * shape.matrix_count, shape.rows, shape.columns],
                        get_compute_dtype(first.weight.dtype),
                    ),
                    _plan_final_call(entries, batch, shape),
                    first.accumulator is not None,
                )
                calls.append(plan_apply(members, batch, rule, self._measures_in_apply))
        return calls

    def _run_calls(
        self,
        gradients: Sequence[KernelGradient],
        scalars: Operand,
        options: Operand,
        clip_factors: tf.Tensor | None,
    ) -> list[tf.Tensor]:
        outputs: list[tf.Tensor] = []
        # ComputeDirections has applied the coupled decay.
        final_options = options * (np.arange(options.shape[1]) != Option.COUPLED_DECAY)
        previous_outputs: dict[str, list[tf.Tensor]] = {}
        for call in self._apply_calls:
            if (batch := self._batches.get(tuple(call.bucket))) is None:
                outputs.append(self._run_apply(call, gradients, scalars, options, clip_factors))
                continue
            factors = self._select_clip_factors(call, clip_factors)
            # One batch at a time holds scratch memory on a device.
            previous = previous_outputs.get(call.device, [])
            with tf.device(call.device), tf.control_dependencies(previous):
                operands = [call.select_values(gradients), call.select_rows(gradients)]
                norms, directions = self._compute_directions(
                    call, batch, [scalars, options, factors, *operands]
                )
                updates = self._orthogonalize(batch, directions, scalars)
                output = self._apply_updates(batch, updates, scalars, final_options, factors)
            previous_outputs[call.device] = [output]
            with tf.control_dependencies([output]):
                outputs.append(tf.identity(norms))
        return outputs

    def _compute_directions(
        self, call: KernelCall, batch: _Batch, inputs: Sequence[Operand | Sequence[tf.Tensor]]
    ) -> list[tf.Tensor]:
        spec = batch.directions
        return dispatch.run_kernel(
            "ComputeDirections",
            inputs,
            lambda: [
                tf.zeros([len(call.bucket) * self._measures_in_apply], tf.float64),
                tf.zeros(spec.shape, spec.dtype),
            ],
            {**call.attributes, "sizes": list(spec.shape), "T": spec.dtype},
            call.variables,
            call.workspace_bytes,
        )

    def _orthogonalize(self, batch: _Batch, directions: tf.Tensor, scalars: Operand) -> tf.Tensor:
        newton_schulz, device = self._newton_schulz, batch.final_call.device
        orthogonalize = functools.partial(newton_schulz.orthogonalize, directions, device)
        if not batch.may_accumulate:
            return orthogonalize()
        return tf.cond(
            tf.equal(scalars[int(Scalar.ACTION)], float(Action.UPDATE)),
            orthogonalize,
            lambda: tf.cast(directions, newton_schulz.select_dtype(directions.dtype, device)),
        )

    def _apply_updates(
        self,
        batch: _Batch,
        updates: tf.Tensor,
        scalars: Operand,
        options: Operand,
        clip_factors: Operand,
    ) -> tf.Tensor:
        """Decays the weights, subtracts `updates` and advances the averages, without clipping."""
        size = len(Scalar) + len(SGD.arguments)
        is_replaced, replacements = np.arange(size) >= len(Scalar), np.zeros(size)
        is_replaced[[Scalar.UNSCALE, Scalar.CLIP_VALUE]] = True
        replacements[Scalar.UNSCALE] = self._newton_schulz.compute_update_scale(
            *batch.directions.shape[1:]
        )
        if tf.is_tensor(clip_factors):
            is_idle = tf.equal(clip_factors, IDLE_CLIP_FACTOR)
            clip_factors = tf.where(is_idle, clip_factors, as_float64(1.0))
        call = batch.final_call
        return dispatch.run_kernel(
            "Apply",
            [
                tf.where(is_replaced, replacements, scalars[:size]),
                options,
                clip_factors,
                [updates],
                [],
            ],
            lambda: [tf.zeros([0], tf.float64)],
            call.attributes,
            call.variables,
            call.workspace_bytes,
        )[0]
