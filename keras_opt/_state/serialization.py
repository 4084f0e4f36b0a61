"""The stored formats: every key that keras-opt adds to a config, a Keras file or a checkpoint.

Released files depend on the string keys in this module, and on the attribute names of `FusedState`,
which TensorFlow uses as checkpoint keys. An optimizer holds it in the attribute `fused_state`,
which is a key too.
"""

import dataclasses
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict, cast

import keras
import numpy as np
import tensorflow as tf

from keras_opt._compat.checkpoints import CheckpointNode
from keras_opt._compat.file_groups import FileStore
from keras_opt._compat.saving import Saveable, VariableAlias
from keras_opt._config.constraints import Hyperparameter, is_dynamic
from keras_opt._config.matrix_selection import RecordedSelection
from keras_opt._config.weight_identity import WeightIdentity, identify_weights
from keras_opt._config.weight_options import WeightOptions, WeightOverride
from keras_opt._config.weight_selector import WeightSelector
from keras_opt._state.factored_state import insert_reconstructed_velocities
from keras_opt._state.saved_state import Manifest, SavedState, get_role, number_keys
from keras_opt._state.skip_reporter import SkipReporter
from keras_opt._state.slot_store import SlotStore
from keras_opt._state.step_statistics import StepStatistics
from keras_opt._state.variable_values import LazyValue, describe_array, describe_variable

FORMAT_VERSION = 2

FUSED_STATE_KEY = "fused_state"
# The keys in the group of `FusedState`, other than those of its variables.
FORMAT_KEY = "format"
MANIFEST_KEY = "manifest"
EXCLUSIONS_KEY = "exclusions"
# The `WeightState` attributes that hold masters. A key is one of these and the weight's index.
MASTER_ROLES = "master", "average_master"

# The names of the variables that only a SavedModel contains.
HYPERPARAMETERS_KEY = "settings"
LOSS_SCALE_HYPERPARAMETERS_KEY = "loss_scale_settings"
# The name of the options table in a SavedModel, and of the overrides in a config.
WEIGHT_OPTIONS_KEY = "weight_options"
# The name in a config of the weights that the indices in the overrides refer to.
WEIGHTS_KEY = "weight_identities"
# The name in a config of the weights that a built Muon has selected.
SELECTION_KEY = "selected_matrices"

type Config = dict[str, object]
type CustomObjects = Mapping[str, object] | None


class _WeightConfig(TypedDict):
    """The stored form of a `WeightIdentity`, without its digest."""

    path: str
    shape: list[int | None] | None


class _SelectionConfig(TypedDict):
    """The stored form of a `RecordedSelection`."""

    arguments: dict[str, object]
    weights: list[_WeightConfig]
    flags: list[bool]


class _OverrideConfig(TypedDict):
    """The stored form of a `WeightOverride`."""

    options: dict[str, object] | None
    patterns: list[str]
    paths: list[str]
    positions: list[int] | None
    layout: str


def serialize_hyperparameter(value: Hyperparameter | None) -> object:
    """Returns the config of `value`. A variable becomes its current value, as in Keras."""
    if isinstance(value, tf.Variable):
        return float(tf.convert_to_tensor(value).numpy())
    return keras.saving.serialize_keras_object(value) if is_dynamic(value) else value


def deserialize_hyperparameter(
    config: object, custom_objects: CustomObjects
) -> Hyperparameter | None:
    if isinstance(config, dict):
        return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)
    return config


def serialize_overrides(overrides: Sequence[WeightOverride]) -> list[_OverrideConfig]:
    """Returns the value of `WEIGHT_OPTIONS_KEY` in a config."""
    selectors = [override.selector for override in overrides]
    if any(x.keys and not x.paths and not x.layout_hash for x in selectors):
        warnings.warn(
            "Decay exclusions that `fuse` copied from a `var_list` are omitted from the config "
            "until the optimizer is built. Build it before saving.",
            stacklevel=2,
        )
    return [
        _OverrideConfig(
            options=None
            if override.options is None
            else {name: serialize_hyperparameter(x) for name, x in override.options.items()},
            patterns=list(selector.patterns),
            paths=list(selector.paths),
            positions=None if selector.indices is None else list(selector.indices),
            layout=selector.layout_hash,
        )
        for override, selector in zip(overrides, selectors, strict=True)
        if selector.patterns or selector.paths or selector.indices
    ]


def deserialize_overrides(config: object, custom_objects: CustomObjects) -> list[WeightOverride]:
    """The inverse of `serialize_overrides`."""
    return [
        WeightOverride(
            WeightSelector(
                patterns=item["patterns"],
                paths=item["paths"],
                indices=item["positions"],
                layout_hash=item["layout"],
                config_indices=item["positions"],
                is_from_config=True,
            ),
            None
            if item["options"] is None
            else {
                name: deserialize_hyperparameter(value, custom_objects)
                for name, value in item["options"].items()
            },
        )
        for item in cast(list[_OverrideConfig], config)
    ]


def serialize_selection(selection: RecordedSelection) -> _SelectionConfig:
    return _SelectionConfig(
        arguments=dict(selection.arguments),
        weights=serialize_weights(selection.weights),
        flags=list(selection.flags),
    )


def deserialize_selection(config: object) -> RecordedSelection:
    item = cast(_SelectionConfig, config)
    return RecordedSelection(item["arguments"], deserialize_weights(item["weights"]), item["flags"])


def serialize_weights(weights: Sequence[WeightIdentity]) -> list[_WeightConfig]:
    """Returns the value of `WEIGHTS_KEY` in a config."""
    return [
        _WeightConfig(path=weight.path, shape=None if weight.shape is None else list(weight.shape))
        for weight in weights
    ]


def deserialize_weights(config: object) -> list[WeightIdentity]:
    """The inverse of `serialize_weights`."""
    return [
        WeightIdentity(item["path"], None if item["shape"] is None else tuple(item["shape"]))
        for item in cast(list[_WeightConfig], config)
    ]


def _serialize_manifest(manifest: Manifest) -> str:
    return json.dumps(
        {
            FORMAT_KEY: FORMAT_VERSION,
            "optimizer": manifest.optimizer_class,
            "rule": manifest.rule,
            "weights": serialize_weights(manifest.weights),
            "digests": [weight.digest for weight in manifest.weights],
            "rules": manifest.weight_rules,
            "variables": [[key.weight_index, key.name] for key in manifest.keys],
        }
    )


def _validate_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This file contains optimizer state of format {version}, from a later release of "
            "keras-opt. Upgrade keras-opt to load it."
        )


def read_manifest(extras: Mapping[str, LazyValue]) -> Manifest | None:
    """Returns the manifest among the values of a `FusedState`, or raises for a later format."""
    if FORMAT_KEY in extras:
        _validate_format(int(extras[FORMAT_KEY].read()))
    if MANIFEST_KEY not in extras:
        return None
    saved = json.loads(extras[MANIFEST_KEY].read().tobytes())
    _validate_format(saved[FORMAT_KEY])
    weights = zip(deserialize_weights(saved["weights"]), saved["digests"], strict=True)
    return Manifest(
        optimizer_class=saved["optimizer"],
        rule=saved["rule"],
        weights=[dataclasses.replace(weight, digest=digest) for weight, digest in weights],
        weight_rules=saved["rules"],
        keys=number_keys((index, name) for index, name in saved["variables"]),
    )


def deserialize_exclusions(text: str | bytes) -> WeightSelector:
    saved = json.loads(text)
    return WeightSelector(indices=saved["positions"], layout_hash=saved["layout"])


def get_master_key(role: str, weight_index: int) -> str:
    """Returns the stored key of a master, given one of the `MASTER_ROLES`."""
    return f"{role}_{weight_index}"


def save_values(values: Sequence[LazyValue], store: FileStore) -> None:
    """Writes the values of Keras's variables under the keys that stock Keras uses."""
    for index, value in enumerate(values):
        store[str(index)] = value.read()


def _describe_text(text: str) -> LazyValue:
    return describe_array(np.frombuffer(text.encode(), np.uint8))


@dataclasses.dataclass(frozen=True)
class PendingState:
    """State that was loaded before `build`, which restores it.

    Attributes:
        saved: The state.
        loaded_count: The number of leading variables that existed, and that `build` leaves alone.
        node: The optimizer's node, if the state comes from a checkpoint.
        has_masters_only: Whether the load skipped everything other than the masters.
    """

    saved: SavedState
    loaded_count: int
    node: CheckpointNode | None = None
    has_masters_only: bool = False


@dataclasses.dataclass
class StateLayout:
    """Describes an optimizer's variables. It holds no reference to the optimizer.

    Attributes:
        store: The per-weight state.
        options: The per-weight options, which also have the list of weights.
        optimizer_class: The name of the optimizer's class.
        rule: The name of its rule.
        variables: Keras's own list of the optimizer's variables.
        extra_variables: The entries of `optimizer.variables` that follow Keras's.
        is_member: Whether the optimizer appears to belong to a `MultiOptimizer`. That class saves
            and loads its members' `variables` by index, so they must be the stock ones.
        pending: The state that `build` will restore.
        restore_callbacks: The functions that `build` calls after it has restored `pending`.
    """

    store: SlotStore
    options: WeightOptions
    optimizer_class: str = ""
    rule: str = ""
    variables: Sequence[keras.Variable] = ()
    extra_variables: list[keras.Variable] = dataclasses.field(default_factory=list)
    is_member: bool = False
    pending: PendingState | None = None
    restore_callbacks: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def list_file_variables(self) -> list[keras.Variable]:
        """Returns the variables of a Keras file, which are those of the stock optimizer."""
        return insert_reconstructed_velocities(self.variables)

    def create_manifest(self, *, with_digests: bool, is_keras_file: bool = False) -> Manifest:
        variables = self.list_file_variables() if is_keras_file else self.variables
        weights = identify_weights(self.options.variables, with_digests=with_digests)
        rules = {weight.index: weight.rule.name for weight in self.store.weights}
        return Manifest(
            optimizer_class=self.optimizer_class,
            rule=self.rule,
            weights=weights,
            weight_rules=[rules.get(index, self.rule) for index in range(len(weights))],
            keys=number_keys(map(get_role, variables)),
        )

    def replace_variables(self, variables: Sequence[keras.Variable]) -> None:
        """Binds Keras's new list of variables, from which it has removed the learning rate."""
        self.variables = variables
        if (pending := self.pending) is None:
            return
        saved, count = pending.saved, len(variables)
        if len(saved.variables) == pending.loaded_count:
            # All values are loaded already, and `build` could take the last one for a slot.
            saved = dataclasses.replace(saved, variables=saved.variables[:count])
        self.pending = dataclasses.replace(pending, saved=saved, loaded_count=count)

    def get_state_to_forward(self) -> SavedState | None:
        """Returns the pending state, if a file that is saved before `build` can contain it."""
        pending = self.pending
        if pending is None or pending.has_masters_only or pending.saved.manifest is None:
            return None
        keys = number_keys(map(get_role, self.variables))
        return pending.saved if pending.saved.manifest.keys[: len(keys)] == keys else None

    def describe_variables(self) -> list[LazyValue]:
        """Returns the values that a Keras file stores for Keras's variables."""
        values = [describe_variable(variable) for variable in self.list_file_variables()]
        forwarded = self.get_state_to_forward()
        return values if forwarded is None else [*values, *forwarded.variables[len(values) :]]


class _SavedManifest(tf.train.experimental.PythonState):
    """The manifest, as JSON. A checkpoint's object graph makes digests unnecessary."""

    def __init__(self, layout: StateLayout) -> None:
        self._layout = layout

    def serialize(self) -> str:
        return _serialize_manifest(self._layout.create_manifest(with_digests=False))

    def deserialize(self, string_value: str | bytes) -> None:
        """Is called only in a `tf.compat.v1` graph, in which TensorFlow restores by index."""
        _validate_format(json.loads(string_value)[FORMAT_KEY])


class _SavedExclusions(tf.train.experimental.PythonState):
    """The decay exclusions, as JSON."""

    def __init__(self, options: WeightOptions) -> None:
        self._options = options

    def serialize(self) -> str:
        selector = self._options.get_exclusions()
        return json.dumps({"layout": selector.layout_hash, "positions": selector.indices})

    def deserialize(self, string_value: str | bytes) -> None:
        self._options.restore_exclusions(deserialize_exclusions(string_value))


class _GraphVariables:
    """Hides a dict of variables from TensorFlow's tracking, so that checkpoints omit them."""

    def __init__(self) -> None:
        self.by_name: dict[str, tf.Variable] = {}


class FusedState(Saveable):
    """The state that stock Keras lacks.

    It is saved beside Keras's variables, so that files also load into a stock optimizer. Its owner
    loads it, together with those variables.

    Args:
        saves_exclusions: False for a wrapper whose inner optimizer is not fused, which has no
            weights and so neither exclusions nor a manifest.

    Attributes:
        store: The optimizer's per-weight state.
        options: The optimizer's per-weight options.
        statistics: The owner of `grad_norm`, `skipped_steps` and `has_average`.
        layout: The description of the optimizer's variables.
    """

    def __init__(self, *, saves_exclusions: bool = True) -> None:
        super().__init__(name=FUSED_STATE_KEY)
        # These are plain Python objects, which neither TensorFlow nor Keras traverses.
        self.store = SlotStore()
        self.options = WeightOptions()
        self.statistics = StepStatistics()
        self.layout = StateLayout(self.store, self.options)
        self.skip_reporter = SkipReporter(self.statistics)
        self._graph_variables = _GraphVariables()
        # The names of the following attributes are checkpoint keys.
        self.masters: dict[str, tf.Variable] = {}
        self.scalars: dict[str, tf.Variable] = {}
        self.grad_norm = self.statistics.grad_norm
        self.skipped_steps = self.statistics.skipped_steps
        self.has_average: tf.Variable | None = None
        self.exclusions = _SavedExclusions(self.options) if saves_exclusions else None
        self.manifest = _SavedManifest(self.layout) if saves_exclusions else None

    def get_graph_variables(self) -> dict[str, tf.Variable]:
        return self._graph_variables.by_name

    def track_graph_variable(self, key: str, variable: tf.Variable) -> None:
        """Includes `variable` in SavedModels, but not in checkpoints or Keras files."""
        self._graph_variables.by_name[key] = variable

    def track_masters(self) -> None:
        """Includes the masters in `store`, and `has_average` if it applies, in every kind of file.

        The caller provides the name scope of the optimizer's variables.
        """
        for weight in self.store.weights:
            for role in MASTER_ROLES:
                if (master := getattr(weight, role)) is not None:
                    self.masters[get_master_key(role, weight.index)] = master
                    name = f"{weight.path}_{role}".replace("/", "_").replace(":", "_")
                    self.layout.extra_variables.append(VariableAlias(master, name))
        if any(weight.average is not None for weight in self.store.weights):
            self.has_average = self.statistics.has_average

    def track_scalar(self, key: str, variable: tf.Variable) -> None:
        """Includes a rule's scalar that Keras's list omits in every kind of file."""
        self.scalars[key] = variable
        self.layout.extra_variables.append(VariableAlias(variable, key))

    def get_statistics(self) -> dict[str, tf.Variable]:
        """Returns the saved variables of `statistics`, by key."""
        variables = {"grad_norm": self.grad_norm, "skipped_steps": self.skipped_steps}
        if self.has_average is not None:
            variables["has_average"] = self.has_average
        return variables

    def save_own_variables(self, store: FileStore) -> None:
        variables = {**self.get_statistics(), **self.masters, **self.scalars}
        values = {key: describe_variable(variable) for key, variable in variables.items()}
        if (forwarded := self.layout.get_state_to_forward()) is not None:
            values = {**forwarded.extras, **values}
        elif self.exclusions is not None:
            manifest = self.layout.create_manifest(with_digests=True, is_keras_file=True)
            values[MANIFEST_KEY] = _describe_text(_serialize_manifest(manifest))
            values[EXCLUSIONS_KEY] = _describe_text(self.exclusions.serialize())
        values[FORMAT_KEY] = describe_array(np.int64(FORMAT_VERSION))
        for key, value in values.items():
            store[key] = value.read()
