"""Caches the plans of eager in-place updates, which take longer to create than to run."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ops import step


class DensePlan(NamedTuple):
    """The validated update of a list of weights that all have a dense gradient.

    Attributes:
        variable_ids: The `id` of each weight and slot.
        references: A weak reference to each of them, whose callback evicts this plan.
        names: The name of each weight, for error messages.
        signatures: The result of `get_gradient_signature` for each weight.
        update: The kernel calls, which also refer to the variables weakly.
        options: The operand of that name. An op would convert an array in every call.
        clip_factors: A tensor of ones, for the same reason.
    """

    variable_ids: list[int]
    references: list[weakref.ref[tf.Variable]]
    names: list[str]
    signatures: list[step.Signature | None]
    update: step.UpdatePlan
    options: tf.Tensor
    clip_factors: tf.Tensor


# The latest plan for each rule name and `id` of a first weight.
_plans: dict[tuple[str, int], DensePlan] = {}


def _replace_with_proxies(entry: step.Entry) -> step.Entry:
    slots = {name: weakref.proxy(slot) for name, slot in entry.slots.items()}
    return dataclasses.replace(entry, weight=weakref.proxy(entry.weight), slots=slots)


def get_dense_plan(
    rule: step.RuleSpec,
    variables: Sequence[tf.Variable],
    options: step.Operand,
    create_entries: Callable[[], Sequence[step.Entry]],
) -> DensePlan:
    """Returns the plan for `variables`, which stays cached until one of them is freed.

    Args:
        rule: The update rule.
        variables: Each weight, followed by its slots.
        options: The options of all weights, which must be the same in every call.
        create_entries: Validates `variables` and returns their entries, on a cache miss.
    """
    variable_ids = list(map(id, variables))
    key = rule.name, variable_ids[0]
    plan = _plans.get(key)
    if plan is None or plan.variable_ids != variable_ids:
        entries = list(map(_replace_with_proxies, create_entries()))
        # The callback holds the bound method, because module globals are cleared at shutdown.
        evict = _plans.pop
        with tf.device(variables[0].device):
            constants = tf.constant(options), tf.ones([len(entries)], tf.float64)
        plan = _plans[key] = DensePlan(
            variable_ids,
            [weakref.ref(variable, lambda _: evict(key, None)) for variable in variables],
            [entry.name for entry in entries],
            [step.get_gradient_signature(entry.weight) for entry in entries],
            step.UpdatePlan(entries, rule, pins_device=False),
            *constants,
        )
    return plan
