"""Divides the entries of a step between kernel calls."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from tf_ops import _compat
from tf_ops.step.entries import Entry
from tf_ops.step.gradients import SummedRows
from tf_ops.step.rules import RuleSpec
from tf_ops.step.views import SlotView

# The indices of the entries that one kernel call receives.
type Bucket = list[int]

# The time of XLA's fusion pass is cubic in the number of variables of one op, and the time of
# TensorFlow's graph optimizer is quadratic.
MAX_VARIABLES_IN_XLA = 256
MAX_ENTRIES_IN_GRAPH = 256
# A bound on the size of a bucket lets the backward pass free that bucket's gradients early.
MAX_BUCKET_ELEMENTS = 8 << 20


def group_by_device(entries: Sequence[Entry], indices: Iterable[int]) -> dict[str, Bucket]:
    """Groups `indices` by the device of their entry's weight."""
    groups: dict[str, Bucket] = {}
    for index in indices:
        groups.setdefault(entries[index].weight.device, []).append(index)
    return groups


def _count_own_variables(entry: Entry, rule: RuleSpec) -> int:
    """Counts the variables of `entry` other than views, which share a few buffers."""
    return sum([not isinstance(variable, SlotView) for variable in entry.list_variables(rule)])


def create_buckets(
    entries: Sequence[Entry], indices: Iterable[int], rule: RuleSpec, *, limit_elements: bool
) -> list[Bucket]:
    """Divides `indices` into buckets. In eager mode there is one bucket for each device.

    Args:
        entries: The entries that `indices` refer to.
        indices: The entries to divide.
        rule: The update rule of those entries.
        limit_elements: Whether a bucket is full once it has `MAX_BUCKET_ELEMENTS` elements.
    """
    groups = list(group_by_device(entries, indices).values())
    if tf.executing_eagerly():
        return groups
    is_xla = _compat.is_tracing_xla()
    max_size = MAX_VARIABLES_IN_XLA if is_xla else MAX_ENTRIES_IN_GRAPH
    max_elements = MAX_BUCKET_ELEMENTS if limit_elements else math.inf
    buckets: list[Bucket] = []
    for group in groups:
        # The first entry on each device starts a new bucket.
        size, element_count = 0, math.inf
        for index in group:
            if element_count >= max_elements or size >= max_size:
                buckets.append([])
                size, element_count = 0, 0
            buckets[-1].append(index)
            size += _count_own_variables(entries[index], rule) if is_xla else 1
            # A sparse gradient is much smaller than its table, and all of them are ready together.
            if not isinstance(entries[index].gradient, SummedRows):
                element_count += entries[index].weight.shape.num_elements() or 0
    # Calls that share a flat buffer run in order, and the last weights get their gradients first.
    return buckets[::-1] if limit_elements else buckets


def merge_bucket_outputs(
    buckets: Iterable[Bucket], outputs: Sequence[tf.Tensor], entry_count: int
) -> tf.Tensor:
    """Merges one vector for each bucket into the values of the first `entry_count` entries."""
    merged = tf.concat(outputs, 0) if len(outputs) > 1 else outputs[0]
    order = list(itertools.chain(*buckets))
    if order == list(range(entry_count)):
        return merged
    return tf.gather(merged, np.argsort(order)[:entry_count])
