"""Assigns saved state to the variables of an optimizer, by the identity of each weight."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_opt._compat.naming import infer_optimizer_class
from keras_opt._compat.variables import Variable, get_variable_path
from keras_opt._config.weight_identity import Matches
from keras_opt._state import serialization
from keras_opt._state.row_slots import are_rules_compatible, expand_row_slot
from keras_opt._state.saved_state import SavedState, StateKey, get_role, number_keys
from keras_opt._state.schedule_free import SQUARED_RATE_SUM
from keras_opt._state.serialization import FusedState
from keras_opt._state.slot_formats import SlotOrigin, get_compute_dtype_name, get_slot_origin
from keras_opt._state.variable_values import LazyValue, assign_values, get_value_shape

# The rule of each stock class that does not have its rule's name, both in lower case.
_RULES_BY_CLASS = {"adamw": "adam"}
_MAX_LISTED_PATHS = 8


@dataclasses.dataclass(frozen=True)
class Correspondence:
    """Relates saved state to an optimizer.

    Attributes:
        keys: The key of each saved variable, or `None` where it is unknown.
        matches: The saved index of each weight that has one.
        is_assumed: Whether `matches` only assumes that the weights are the same.
    """

    keys: Sequence[StateKey | None]
    matches: Matches
    is_assumed: bool = False


@dataclasses.dataclass
class RestorePlan:
    """The assignments of one load.

    Attributes:
        loaded: Each variable that has a saved value, with that value.
        defaulted: Each variable of `FusedState` that the file lacks, which becomes zero.
        reset: Each of Keras's per-weight variables that the file lacks, which is initialized again.
    """

    loaded: list[tuple[Variable, LazyValue]] = dataclasses.field(default_factory=list)
    defaulted: list[tf.Variable] = dataclasses.field(default_factory=list)
    reset: list[keras.Variable] = dataclasses.field(default_factory=list)

    def add_extra(self, variable: tf.Variable, value: LazyValue | None) -> None:
        if value is None or value.shape != tuple(variable.shape):
            self.defaulted.append(variable)
        else:
            self.loaded.append((variable, value))

    def execute(self) -> None:
        """Assigns the values, one at a time. If one is invalid, none is assigned."""
        pairs = [
            *self.loaded,
            *((variable, _describe_initial_value(variable)) for variable in self.defaulted),
            *((variable, _describe_initial_value(variable)) for variable in self.reset),
        ]
        assign_values([variable for variable, _ in pairs], [value for _, value in pairs])


def _describe_initial_value(variable: Variable) -> LazyValue:
    shape, origin = get_value_shape(variable), get_slot_origin(variable)
    if origin is None:
        return LazyValue(shape, False, functools.partial(np.zeros, shape, np.float32))
    dtype = "float32" if variable.dtype == "int8" else get_compute_dtype_name(variable)
    return LazyValue(shape, False, functools.partial(origin.initializer, shape, dtype))


def find_other_rule(saved: SavedState, state: FusedState, optimizer_name: str) -> str | None:
    """Returns the class of the saved optimizer if it is known to have another rule."""
    if saved.manifest is not None:
        return None if saved.manifest.rule == state.layout.rule else saved.manifest.optimizer_class
    # Without a manifest, the only record of the class is a default name such as "adam_1".
    if saved.optimizer_name in (None, optimizer_name):
        return None
    class_name = infer_optimizer_class(saved.optimizer_name or "")
    if class_name is None:
        return None
    rule = _RULES_BY_CLASS.get(class_name.lower(), class_name.lower())
    return None if rule == state.layout.rule.lower() else class_name


def warn_other_rule(saved_class: str, state: FusedState, optimizer_name: str) -> None:
    warnings.warn(
        f"Skipping variable loading for optimizer '{optimizer_name}', because it is "
        f"{state.layout.optimizer_class} whereas the saved optimizer is {saved_class}, whose "
        "update rule differs.",
        stacklevel=2,
    )


def plan_statistics(extras: Mapping[str, LazyValue], state: FusedState) -> RestorePlan:
    """Returns the assignments to the `get_statistics` of `state`."""
    plan = RestorePlan()
    for key, variable in state.get_statistics().items():
        plan.add_extra(variable, extras.get(key))
    return plan


def _plan_masters(
    plan: RestorePlan, saved: SavedState, state: FusedState, matches: Matches, role: str
) -> None:
    for weight in state.store.weights:
        if (master := getattr(weight, role)) is not None:
            index = matches.get(weight.index)
            key = "" if index is None else serialization.get_master_key(role, index)
            plan.add_extra(master, saved.extras.get(key))


def restore_masters(saved: SavedState, state: FusedState, matches: Matches) -> RestorePlan:
    """Restores only the masters of the weights, which are valid under any rule."""
    plan = RestorePlan()
    _plan_masters(plan, saved, state, matches, "master")
    plan.execute()
    return plan


def _get_saved_key(key: StateKey, matches: Matches) -> StateKey | None:
    if key.weight_index is None:
        return key
    if key.weight_index not in matches:
        return None
    return key._replace(weight_index=matches[key.weight_index])


def plan_restore(
    saved: SavedState, state: FusedState, correspondence: Correspondence, loaded_count: int = 0
) -> RestorePlan:
    """Returns the assignments that restore `saved`, except to the first `loaded_count` variables.

    A shared variable that the file lacks, such as the learning rate, keeps its value.
    """
    plan, variables = plan_statistics(saved.extras, state), list(state.layout.variables)
    values = dict(zip(correspondence.keys, saved.variables, strict=True))
    values.pop(None, None)
    slot_matches = correspondence.matches
    if saved.manifest is not None and not correspondence.is_assumed:
        rules = state.layout.create_manifest(with_digests=False).weight_rules
        saved_rules = saved.manifest.weight_rules
        slot_matches = {
            i: j for i, j in slot_matches.items() if are_rules_compatible(rules[i], saved_rules[j])
        }
    keys = number_keys(map(get_role, variables))
    for variable, key in zip(variables[loaded_count:], keys[loaded_count:], strict=True):
        # Whether `variables` lists Nadam's scalar depends on whether the optimizer is wrapped.
        extra = saved.extras.get(key.name) if key.weight_index is None else None
        saved_key = _get_saved_key(key, slot_matches)
        if (value := values.get(saved_key, extra)) is not None:
            plan.loaded.append((variable, expand_row_slot(value, variable, saved, saved_key)))
        elif key.weight_index is not None:
            plan.reset.append(variable)
    for name, scalar in state.scalars.items():
        if (value := saved.extras.get(name, values.get(StateKey(None, name)))) is not None:
            plan.loaded.append((scalar, value))
        elif name == SQUARED_RATE_SUM:
            plan.defaulted.append(scalar)
    for role in serialization.MASTER_ROLES:
        _plan_masters(plan, saved, state, correspondence.matches, role)
    return plan


def execute_restore(
    plan: RestorePlan,
    saved: SavedState,
    state: FusedState,
    correspondence: Correspondence,
    optimizer_name: str,
) -> None:
    """Executes the result of `plan_restore`, and restores what depends on it."""
    plan.execute()
    state.skip_reporter.reset_baseline()
    origins = [origin for origin in map(get_slot_origin, plan.reset) if origin is not None]
    if any(origin.name == "average" for origin in origins):
        clear_has_average(state)
    if origins:
        _warn_reset_state(origins, state, optimizer_name)
    matches = None if correspondence.is_assumed else correspondence.matches
    if saved.manifest is not None and matches is not None:
        state.options.update_matches(saved.manifest.weights, matches)
    if state.options.variables and (text := saved.extras.get(serialization.EXCLUSIONS_KEY)):
        exclusions = serialization.deserialize_exclusions(text.read().tobytes())
        state.options.restore_exclusions(exclusions, matches)


def clear_has_average(state: FusedState) -> None:
    """Records that the averages come from a source that does not say whether they are filled."""
    assign_values([state.statistics.has_average], [0])


def _warn_reset_state(origins: Sequence[SlotOrigin], state: FusedState, name: str) -> None:
    indices = sorted({origin.weight_index for origin in origins})
    paths = [get_variable_path(state.options.variables[i]) for i in indices[:_MAX_LISTED_PATHS]]
    omitted_count = len(indices) - len(paths)
    warnings.warn(
        f"Optimizer '{name}' found no saved {sorted({origin.name for origin in origins})} for the "
        f"weights {paths}{f' and {omitted_count} more' if omitted_count else ''}, so that state "
        "starts afresh. The saved optimizer did not update those weights, had other arguments, or "
        "has paths that do not identify them.",
        stacklevel=2,
    )
