"""The part of a fused step that depends only on which weights have which kind of gradient."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from keras_opt._state.slot_store import SlotStore
from keras_opt._state.weight_state import WeightState
from tf_ops import step

# Eager mode keeps a kernel for each distinct set of weights, and never evicts it. After this many
# sets, a step passes all weights, with placeholders for the missing gradients.
MAX_EAGER_PLANS = 16


class GradientKind(enum.IntEnum):
    DENSE = 0
    SPARSE = 1
    # A sparse gradient whose update skips the rows that it does not contain.
    LAZY = 2


@dataclasses.dataclass(frozen=True, slots=True)
class FusedPlan:
    """What `FusedBackend` can reuse between steps.

    Attributes:
        kernels: The calls of Measure and Apply.
        decision_entries: The `entries` operand of Decide, without placeholders.
    """

    kernels: step.UpdatePlan
    decision_entries: np.ndarray


@dataclasses.dataclass
class PlanCache:
    """The plans of one optimizer's eager steps.

    Attributes:
        sparse_indices: The indices of the weights that have had a sparse gradient, in any mode.
    """

    sparse_indices: set[int] = dataclasses.field(default_factory=set)
    _plans: dict[Hashable, FusedPlan] = dataclasses.field(default_factory=dict)

    def has_capacity_for(self, key: Hashable) -> bool:
        return (
            not tf.executing_eagerly() or key in self._plans or len(self._plans) < MAX_EAGER_PLANS
        )

    def get_or_create(self, key: Hashable, create_plan: Callable[[], FusedPlan]) -> FusedPlan:
        """Returns the plan for `key`. A plan for a graph is used once, so it is not stored."""
        if not tf.executing_eagerly():
            return create_plan()
        if key not in self._plans:
            if len(self._plans) == 2 * MAX_EAGER_PLANS:
                self._plans.popitem()
            self._plans[key] = create_plan()
        return self._plans[key]


def create_plan(
    store: SlotStore,
    weights: Sequence[WeightState],
    gradients: Sequence[step.KernelGradient],
    kinds: Sequence[GradientKind],
    *,
    measures_in_apply: bool,
) -> FusedPlan:
    """Plans the update of `weights`, and of the moving averages of all other weights."""
    entries = [store.create_entry(weight) for weight in weights]
    for entry, gradient, kind in zip(entries, gradients, kinds, strict=True):
        entry.gradient, entry.lazy = gradient, kind is GradientKind.LAZY
    decision_entries = np.array(
        [
            (entry.index, step.DecisionEntryFlag.IS_FLOAT64 * (entry.weight.dtype == tf.float64))
            for entry in entries
        ],
        np.int64,
    ).reshape(-1, 2)
    partitions, rules = _partition_duplicates(entries), [weight.rule for weight in weights]
    for entry, rule in zip(entries, rules, strict=True):
        if rule.applies_weight_decay:
            entry.decay_count = 0
    for weight in store.list_other_weights(weights):
        if weight.average is not None:
            partitions[0].append(len(entries))
            entries.append(store.create_entry(weight))
            rules.append(weight.rule)
    create_kernels = (
        step.UpdatePlan
        if store.newton_schulz is None
        else functools.partial(step.MatrixUpdatePlan, newton_schulz=store.newton_schulz)
    )
    kernels = create_kernels(
        entries, rules, partitions=partitions, measures_in_apply=measures_in_apply
    )
    return FusedPlan(kernels, decision_entries)


def _partition_duplicates(entries: Sequence[step.Entry]) -> list[list[int]]:
    """Partitions the entry indices, with the nth occurrence of a weight in the nth partition.

    It also adjusts the entries of a repeated weight to Keras's order: the first applies the decay
    once per occurrence, and only the last updates the average and resets the accumulator.
    """
    counts = collections.Counter(entry.index for entry in entries)
    partitions: list[list[int]] = [[] for _ in range(max(counts.values(), default=1))]
    seen: collections.Counter[int] = collections.Counter()
    for i, entry in enumerate(entries):
        occurrence, count = seen[entry.index], counts[entry.index]
        seen[entry.index] += 1
        partitions[occurrence].append(i)
        entry.decay_count = count if occurrence == 0 else 0
        if occurrence < count - 1:
            entry.average = entry.average_master = None
            entry.resets_accumulator = False
    return partitions
