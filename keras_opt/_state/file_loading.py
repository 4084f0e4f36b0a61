"""Loads an optimizer's state from a `.keras` or `.weights.h5` file."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence

import keras

from keras_opt._compat.file_groups import INNER_OPTIMIZER, FileGroup
from keras_opt._config.weight_identity import identify_weights, match_weights
from keras_opt._state import restoration, serialization
from keras_opt._state.factored_state import adapt_placeholders
from keras_opt._state.restoration import Correspondence
from keras_opt._state.saved_state import SavedState, get_role, number_keys
from keras_opt._state.serialization import FusedState, PendingState
from keras_opt._state.stock_keys import find_stock_keys
from keras_opt._state.variable_values import LazyValue, assign_values


def _describe_group(group: FileGroup) -> dict[str, LazyValue]:
    return {
        key: LazyValue(shape, is_int8, functools.partial(group.read_array, key))
        for key, (shape, is_int8) in group.describe_arrays().items()
    }


def _read_state(group: FileGroup) -> SavedState:
    values = _describe_group(group)
    extras = _describe_group(group.get_child(serialization.FUSED_STATE_KEY))
    return SavedState(
        variables=[values[key] for key in sorted(filter(str.isdigit, values), key=int)],
        extras=extras,
        manifest=serialization.read_manifest(extras),
        optimizer_name=group.get_owner_name(),
    )


def _find_optimizer_group(group: FileGroup) -> FileGroup:
    """Returns the group of the optimizer, whether or not it was saved inside a wrapper."""
    if (inner := group.get_child(INNER_OPTIMIZER)).list_keys():
        return inner
    wrapper = group.get_wrapper_group()
    return group if wrapper is None or group.list_keys() else wrapper


def _warn_other_count(name: str, count: int, saved_count: int, *, is_built: bool) -> None:
    warnings.warn(
        f"Skipping variable loading for optimizer '{name}', because it has {count} variables "
        f"whereas the saved optimizer has {saved_count} variables."
        + ("" if is_built else " Call `optimizer.build` before loading."),
        stacklevel=2,
    )


def _find_correspondence(
    saved: SavedState, state: FusedState, has_saved_values: bool
) -> Correspondence:
    manifest, weights = saved.manifest, state.options.variables
    if manifest is None or not manifest.weights:
        roles = list(map(get_role, state.layout.list_file_variables()))
        own_keys = number_keys(adapt_placeholders(roles, state.store.weights, len(saved.variables)))
        keys = find_stock_keys(saved, state) or own_keys
        return Correspondence(keys, {i: i for i in range(len(weights))}, is_assumed=True)
    current = identify_weights(weights)
    if current != manifest.weights:
        current = identify_weights(weights, with_digests=True)
    matches = match_weights(manifest.weights, current, has_saved_values=has_saved_values)
    return Correspondence(manifest.keys, matches)


def restore_state(
    pending: PendingState, state: FusedState, name: str, *, has_saved_values: bool = False
) -> None:
    """Restores state from a Keras file into the built optimizer `name`.

    `has_saved_values` says that its weights have just been loaded from the same file.
    """
    saved = pending.saved
    correspondence = _find_correspondence(saved, state, has_saved_values)
    if pending.has_masters_only:
        restoration.restore_masters(saved, state, correspondence.matches)
    elif len(correspondence.keys) == len(saved.variables):
        plan = restoration.plan_restore(saved, state, correspondence, pending.loaded_count)
        restoration.execute_restore(plan, saved, state, correspondence, name)
    elif len(saved.variables) != pending.loaded_count or not saved.variables:
        _warn_other_count(name, len(correspondence.keys), len(saved.variables), is_built=True)


def load_optimizer(group: FileGroup, state: FusedState, name: str, *, is_built: bool) -> None:
    """Loads the fused optimizer `name`, or warns about the state that it leaves out.

    Before `build`, a model's file is skipped as in Keras unless the number of variables is equal,
    so that pretrained weights do not replace a new optimizer's learning rate and step count. The
    masters are kept for `build` in either case, and so is all the state of a copied optimizer.
    """
    saved, count = _read_state(_find_optimizer_group(group)), len(state.layout.variables)
    has_masters_only = True
    if saved_class := restoration.find_other_rule(saved, state, name):
        restoration.warn_other_rule(saved_class, state, name)
    elif not is_built and not group.is_optimizer_copy and count != len(saved.variables):
        _warn_other_count(name, count, len(saved.variables), is_built=False)
    else:
        has_masters_only = False
    if is_built:
        pending = PendingState(saved, 0, has_masters_only=has_masters_only)
        restore_state(pending, state, name, has_saved_values=group.is_in_model_optimizer)
        return
    if has_masters_only:
        masters = {key: x for key, x in saved.extras.items() if key.startswith("master_")}
        saved = dataclasses.replace(saved, variables=[], extras=masters)
    else:
        # The variables that exist before `build` come first.
        plan = restoration.plan_statistics(saved.extras, state)
        plan.loaded += zip(state.layout.variables, saved.variables, strict=False)
        plan.execute()
    state.layout.pending = PendingState(saved.read_into_memory(), count, None, has_masters_only)


def load_wrapper(
    group: FileGroup,
    variables: Sequence[keras.Variable],
    own_count: int,
    state: FusedState | None,
    name: str,
) -> None:
    """Loads the variables of a loss-scale wrapper. Keras then loads the inner optimizer.

    Args:
        group: The wrapper's group.
        variables: The wrapper's variables and then the inner optimizer's, without masters.
        own_count: The number of the wrapper's own variables.
        state: The wrapper's own `FusedState`, if its inner optimizer has none.
        name: The wrapper's name.
    """
    saved = _read_state(group)
    if group.path is None:
        # A dict has no group for the inner optimizer.
        if len(saved.variables) == len(variables):
            assign_values(variables, saved.variables)
        else:
            _warn_other_count(name, len(variables), len(saved.variables), is_built=True)
        return
    # The file has no scale if its optimizer was not wrapped, or if Keras's wrapper was not built.
    inner_count = sum(map(str.isdigit, group.get_child(INNER_OPTIMIZER).list_keys()))
    is_complete = saved.manifest is None and len(saved.variables) == len(variables)
    if is_complete or (
        inner_count and (saved.extras or len(saved.variables) - inner_count == own_count)
    ):
        assign_values(variables[:own_count], saved.variables[:own_count])
    if state is not None:
        restoration.plan_statistics(saved.extras, state).execute()
        if is_complete:
            # The baseline includes the inner optimizer's counter, which Keras loads only later.
            assign_values([variables[own_count]], [saved.variables[own_count]])
        state.skip_reporter.reset_baseline()
