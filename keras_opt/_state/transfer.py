"""Copies the options and state of a fused optimizer to another one on the same weights."""

import dataclasses
from collections.abc import Collection

import numpy as np

from keras_opt._state import restoration, serialization
from keras_opt._state.saved_state import SavedState
from keras_opt._state.serialization import FusedState
from keras_opt._state.variable_values import describe_array


def copy_options(source: FusedState, target: FusedState) -> None:
    """Gives the unbuilt `target` the per-weight options and decay exclusions of `source`."""
    target.options.config_weights = source.options.config_weights
    target.options.matrix_selection = source.options.matrix_selection
    target.options.overrides = [
        dataclasses.replace(override, selector=dataclasses.replace(override.selector))
        for override in source.options.overrides
    ]


def copy_variables(
    source: FusedState, target: FusedState, target_name: str, omitted_roles: Collection[str]
) -> None:
    """Assigns the state of `source` to `target`, with the conversions of loading a Keras file.

    Args:
        source: The state to read.
        target: The state to write. It is built on the same weights, or else neither is built.
        target_name: The name of its optimizer, for a warning about state that `source` lacks.
        omitted_roles: The variables that keep their values, such as "learning_rate".
    """
    store: dict[str, np.ndarray] = {}
    source.save_own_variables(store)
    store.pop(serialization.EXCLUSIONS_KEY, None)
    manifest = source.layout.create_manifest(with_digests=False, is_keras_file=True)
    saved = SavedState(
        variables=source.layout.describe_variables()[: len(manifest.keys)],
        extras={key: describe_array(value) for key, value in store.items()},
        manifest=manifest,
        optimizer_name=None,
    )
    keys = [None if key.name in omitted_roles else key for key in manifest.keys]
    indices = range(len(manifest.weights))
    correspondence = restoration.Correspondence(keys, dict(zip(indices, indices, strict=True)))
    plan = restoration.plan_restore(saved, target, correspondence)
    restoration.execute_restore(plan, saved, target, correspondence, target_name)
    if (pending := source.layout.pending) is not None:
        loaded_count = len(target.layout.variables)
        target.layout.pending = dataclasses.replace(pending, loaded_count=loaded_count)
