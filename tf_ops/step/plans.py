"""Calls the Measure and Apply kernels on a list of weights."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ops import _compat
from tf_ops._runtime import cuda, dispatch, xla
from tf_ops.step.abi import Flag
from tf_ops.step.buckets import Bucket, create_buckets, group_by_device, merge_bucket_outputs
from tf_ops.step.entries import Entry
from tf_ops.step.gradients import SummedRows, get_check_op_name
from tf_ops.step.rules import RuleSpec
from tf_ops.step.scalars import Number, Operand, as_float64
from tf_ops.step.views import encode_slices

# A dense gradient, or a result of `coalesce_gradients`.
type KernelGradient = tf.Tensor | SummedRows

_NO_CLIP_FACTORS = np.zeros(0)


class ApplyResult(NamedTuple):
    """The result of `UpdatePlan.apply`.

    Attributes:
        outputs: One tensor for each Apply op. Ops that must follow the update depend on these.
        norms: What `UpdatePlan.measure` would return, if the plan has `measures_in_apply`.
    """

    outputs: list[tf.Tensor]
    norms: tf.Tensor | None


class KernelCall(NamedTuple):
    """The part of one Measure or Apply call that does not depend on the gradients' values.

    Attributes:
        bucket: The indices of its entries.
        gradient_indices: Those of `bucket` that have a gradient.
        row_indices: Those of `bucket` whose row indices the kernel receives.
        variables: The variables that hold the entries' state.
        workspace_bytes: Its scratch memory on a GPU, or None if that depends on a sparse gradient.
    """

    bucket: Bucket
    gradient_indices: list[int]
    row_indices: list[int]
    device: str
    variables: list[tf.Variable]
    attributes: xla.Attributes
    workspace_bytes: int | None

    def select_values(self, gradients: Sequence[KernelGradient]) -> list[tf.Tensor]:
        selected = map(gradients.__getitem__, self.gradient_indices)
        return [x.sums if type(x) is SummedRows else x for x in selected]

    def select_rows(self, gradients: Sequence[KernelGradient]) -> list[tf.Tensor]:
        return [gradients[index].rows for index in self.row_indices]


def _get_workspace_bytes(entries: Sequence[Entry], *, is_factored: bool = False) -> int | None:
    sizes = [entry.weight.shape.num_elements() for entry in entries]
    if None in sizes or any(
        isinstance(x.gradient, SummedRows) or x.blocks_within_rows for x in entries
    ):
        return None
    weights = [entry.weight for entry in entries] if is_factored else []
    factor_bytes = sum(cuda.get_factor_workspace_bytes(x.shape, x.dtype.size) for x in weights)
    return cuda.get_workspace_bytes(len(entries), sum(sizes)) + factor_bytes


def _plan_measure(entries: Sequence[Entry], bucket: Bucket) -> KernelCall:
    members = [entries[index] for index in bucket]
    variables, slices = encode_slices([x.accumulator for x in members if x.accumulator is not None])
    return KernelCall(
        bucket,
        bucket,
        [
            index
            for index, entry in zip(bucket, members, strict=True)
            if isinstance(entry.gradient, SummedRows) and entry.accumulator is not None
        ],
        members[0].weight.device,
        variables,
        {"flags": [entry.get_flags() for entry in members], "slices": slices},
        _get_workspace_bytes(members),
    )


def plan_apply(
    entries: Sequence[Entry], bucket: Bucket, rule: RuleSpec, measures: bool
) -> KernelCall:
    members = [entries[index] for index in bucket]
    variables, slices = encode_slices([x for entry in members for x in entry.list_variables(rule)])
    return KernelCall(
        bucket,
        [index for index in bucket if entries[index].gradient is not None],
        [index for index in bucket if isinstance(entries[index].gradient, SummedRows)],
        members[0].weight.device,
        variables,
        {
            "rule": rule.name,
            "slots": rule.get_slot_mask(members[0].slots),
            "flags": [entry.get_flags() for entry in members],
            "positions": [entry.index for entry in members],
            "decays": [entry.decay_count for entry in members],
            "names": "\n".join([entry.name.replace("\n", " ") for entry in members]),
            "measure": measures,
            "slices": slices,
        },
        _get_workspace_bytes(members, is_factored=rule.is_factored),
    )


def _group_by_rule(rules: Sequence[RuleSpec], indices: Iterable[int]) -> dict[RuleSpec, Bucket]:
    groups: dict[RuleSpec, Bucket] = {}
    for index in indices:
        groups.setdefault(rules[index], []).append(index)
    return groups


class UpdatePlan:
    """The kernel calls that update a list of weights. In eager mode it serves any number of steps.

    The plan does not keep the entries' gradients. Its methods take `gradients`, which has one
    element for each entry that had a gradient, sparse where that one was sparse.

    Args:
        entries: The weights. Those with the same rule have the same slots, and those without a
            gradient come last.
        rule: The update rule, or one for each entry. All rules receive the same `scalars`, so they
            must have the same arguments.
        partitions: Groups of indices into `entries`, which are updated in this order. The entries
            of one group share no variable. By default all entries form one group.
        measures_in_apply: Whether `apply` computes the gradient norms. No update then waits for a
            norm, so buckets are limited in size to let the backward pass free gradients early.
        pins_device: Whether to assign each op explicitly to the device of its weights.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        rule: RuleSpec | Sequence[RuleSpec],
        *,
        partitions: Sequence[Sequence[int]] | None = None,
        measures_in_apply: bool = False,
        pins_device: bool = True,
    ) -> None:
        self._measures_in_apply, self._pins_device = measures_in_apply, pins_device
        self._gradient_count = sum([entry.gradient is not None for entry in entries])
        self._weights = [(entry.name, entry.weight) for entry in entries]
        self._measure_calls = [
            _plan_measure(entries, bucket)
            for bucket in group_by_device(entries, range(self._gradient_count)).values()
        ]
        rules = [rule] * len(entries) if isinstance(rule, RuleSpec) else rule
        self._apply_calls = [
            call
            for indices in partitions or [range(len(entries))]
            for spec, group in _group_by_rule(rules, indices).items()
            for call in self._plan_calls(entries, group, spec)
        ]
        self._unchecked_indices = [
            index
            for call in self._apply_calls
            for index in call.row_indices
            if _compat.is_tracing_xla() or cuda.may_be_gpu(call.device)
        ]

    def _plan_calls(
        self, entries: Sequence[Entry], indices: Bucket, rule: RuleSpec
    ) -> list[KernelCall]:
        measures = self._measures_in_apply
        buckets = create_buckets(entries, indices, rule, limit_elements=measures)
        return [plan_apply(entries, bucket, rule, measures) for bucket in buckets]

    @property
    def has_several_calls(self) -> bool:
        """Whether the update consists of more than one Apply op."""
        return len(self._apply_calls) > 1

    def check_indices(self, gradients: Sequence[KernelGradient]) -> tf.Tensor | None:
        """Returns a boolean tensor that is true if every sparse gradient's indices are in range.

        A GPU kernel cannot raise, so SumRows marks an invalid gradient with a negative first row,
        and a later call raises. XLA ignores control dependencies, so there this data dependency is
        what orders every update after the checks.

        Returns:
            The tensor, or None if an invalid index would raise before any update anyway.
        """
        first_rows = [gradients[index].rows[:1] for index in self._unchecked_indices]
        return tf.reduce_all(tf.concat(first_rows, 0) >= 0) if first_rows else None

    def measure(self, gradients: Sequence[KernelGradient], unscale: Number) -> tf.Tensor:
        """Returns the float64 norm of `gradient * unscale + accumulator` for each gradient."""
        outputs = []
        for call in self._measure_calls:
            with tf.device(call.device):
                outputs.append(
                    _run_measure(
                        unscale,
                        call.select_values(gradients),
                        call.attributes,
                        call.workspace_bytes,
                        [variable.value() for variable in call.variables],
                        call.select_rows(gradients),
                    )
                )
        buckets = [call.bucket for call in self._measure_calls]
        return merge_bucket_outputs(buckets, outputs, self._gradient_count)

    def apply(
        self,
        gradients: Sequence[KernelGradient],
        scalars: Operand,
        options: Operand,
        clip_factors: tf.Tensor | None = None,
    ) -> ApplyResult:
        """Updates the weights and their state in place.

        An Apply op validates its own operands before it writes. If there are several, all of them
        wait for the checks of every gradient, so that an invalid gradient changes no variable.

        Args:
            gradients: The gradients.
            scalars: The result of `Scalars.pack`, or `KernelDecision.scalars`.
            options: A float64 table with a row for each `Entry.index` and a column per `Option`.
            clip_factors: A factor for each gradient.
        """
        checks = list(self._create_runtime_checks(gradients)) if self.has_several_calls else []
        with tf.control_dependencies(checks):
            outputs = self._run_calls(gradients, scalars, options, clip_factors)
        if not self._measures_in_apply or not self._gradient_count:
            return ApplyResult(outputs, None)
        buckets = [call.bucket for call in self._apply_calls]
        return ApplyResult(outputs, merge_bucket_outputs(buckets, outputs, self._gradient_count))

    def _create_runtime_checks(self, gradients: Sequence[KernelGradient]) -> Iterable[tf.Tensor]:
        """Yields tensors that depend on every gradient check that can still fail at run time."""
        for gradient, (name, weight) in zip(gradients, self._weights, strict=False):
            if isinstance(gradient, SummedRows):
                shape = [None, *weight.shape[1:]]
                yield tf.ensure_shape(gradient.sums, shape, get_check_op_name(name))
            elif not gradient.shape.is_fully_defined():
                yield tf.ensure_shape(gradient, weight.shape, get_check_op_name(name))

    def _run_calls(
        self,
        gradients: Sequence[KernelGradient],
        scalars: Operand,
        options: Operand,
        clip_factors: tf.Tensor | None,
    ) -> list[tf.Tensor]:
        return [
            self._run_apply(call, gradients, scalars, options, clip_factors)
            for call in self._apply_calls
        ]

    def _select_clip_factors(self, call: KernelCall, clip_factors: tf.Tensor | None) -> Operand:
        if clip_factors is None:
            return _NO_CLIP_FACTORS
        if call.bucket == list(range(self._gradient_count)):
            return clip_factors
        # The kernel ignores the factor of an entry without a gradient, so any index serves.
        return tf.gather(clip_factors, np.minimum(call.bucket, self._gradient_count - 1))

    def _run_apply(
        self,
        call: KernelCall,
        gradients: Sequence[KernelGradient],
        scalars: Operand,
        options: Operand,
        clip_factors: tf.Tensor | None,
    ) -> tf.Tensor:
        factors = self._select_clip_factors(call, clip_factors)
        with tf.device(call.device) if self._pins_device else contextlib.nullcontext():
            return dispatch.run_kernel(
                "Apply",
                [
                    scalars,
                    options,
                    factors,
                    call.select_values(gradients),
                    call.select_rows(gradients),
                ],
                lambda: [tf.zeros([len(call.bucket) * self._measures_in_apply], tf.float64)],
                call.attributes,
                call.variables,
                call.workspace_bytes,
            )[0]


def _run_measure(
    unscale: Number,
    values: Sequence[tf.Tensor],
    attributes: xla.Attributes,
    workspace_bytes: int | None,
    accumulators: Sequence[tf.Tensor] = (),
    accumulated_rows: Sequence[tf.Tensor] = (),
) -> tf.Tensor:
    return dispatch.run_kernel(
        "Measure",
        [as_float64(unscale), values, accumulators, accumulated_rows],
        lambda: [tf.zeros([len(values)], tf.float64)],
        attributes,
        workspace_bytes=workspace_bytes,
    )[0]


def compute_norm(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the L2 norm of `tensor` as a float64 scalar, without intermediate overflow."""
    size = tensor.shape.num_elements()
    workspace_bytes = None if size is None else cuda.get_workspace_bytes(1, size)
    return tf.squeeze(
        _run_measure(1.0, [tensor], {"flags": [int(Flag.HAS_GRADIENT)]}, workspace_bytes)
    )
