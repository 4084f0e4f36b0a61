"""Per-weight options and decay exclusions, and the table through which a step reads them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from keras_opt._compat.variables import Variable
from keras_opt._config.constraints import (
    CLIP_THRESHOLD,
    FINITE,
    NON_NEGATIVE,
    Hyperparameter,
    is_dynamic,
    validate_boolean,
)
from keras_opt._config.hyperparameters import HostArray, evaluate_hyperparameter
from keras_opt._config.matrix_selection import RecordedSelection
from keras_opt._config.weight_identity import (
    Matches,
    WeightIdentity,
    identify_weights,
    match_weights,
)
from keras_opt._config.weight_selector import WeightSelector, compute_layout_hash
from tf_ops.step import Option

type OptionValues = dict[str, Hyperparameter | None]

# The column of each option in the table. The kernels read the columns in `Option`.
OPTION_COLUMNS: Mapping[str, int] = {
    **{option.name.lower(): int(option) for option in Option},
    "global_clipnorm": len(Option),
}
_CONSTRAINTS = {
    "l2": NON_NEGATIVE,
    "coupled_decay": NON_NEGATIVE,
    "weight_decay": FINITE,
    "learning_rate_scale": NON_NEGATIVE,
    "global_clipnorm": CLIP_THRESHOLD,
}
_BOOLEAN_OPTIONS = "lazy", "orthogonalize", "rowwise"
# The options that default to the optimizer's attribute of the same name.
INHERITED_OPTIONS = "weight_decay", "global_clipnorm", "lazy"


def validate_options(options: Mapping[str, object]) -> OptionValues:
    """Validates the keyword arguments of `set_weight_options`, and drops those that are `None`."""
    validated: OptionValues = {
        name: validate_boolean(name, value)
        if name in _BOOLEAN_OPTIONS
        else cast(str, value)
        if name == "state_dtype"
        else _CONSTRAINTS[name].validate(name, value)
        for name, value in options.items()
        if value is not None
    }
    for name in "l2", "coupled_decay":
        if is_dynamic(validated.get(name)):
            raise ValueError(f"`{name}` must be a number. Received: {validated[name]!r}")
    return validated


@dataclasses.dataclass
class WeightOverride:
    """One call of `set_weight_options`, or of `exclude_from_weight_decay` if `options` is None."""

    selector: WeightSelector
    options: OptionValues | None = None

    @property
    def is_exclusion(self) -> bool:
        return self.options is None


@dataclasses.dataclass
class ResolvedOptions:
    """The options of one weight. `WeightOptions` keeps both dicts up to date.

    Attributes:
        defaults: The values for a weight without overrides. All weights share this dict.
        overrides: The values set for this weight. An exclusion sets `weight_decay` to `None`.
        default_names: The key in `defaults` of each option that this weight inherits from another
            attribute, such as Muon's `adam_weight_decay` for `weight_decay`.
    """

    defaults: OptionValues
    overrides: OptionValues = dataclasses.field(default_factory=dict)
    default_names: dict[str, str] = dataclasses.field(default_factory=dict)

    def get(self, name: str) -> Hyperparameter | None:
        if name in self.overrides:
            return self.overrides[name]
        return self.defaults[self.default_names.get(name, name)]

    def inherits_from(self, name: str, attribute: str) -> bool:
        """Returns whether the option `name` has the value of the optimizer's `attribute`."""
        return name not in self.overrides and self.default_names.get(name, name) == attribute

    def is_overridden(self, name: str) -> bool:
        return self.overrides.get(name) is not None

    @property
    def is_excluded_from_decay(self) -> bool:
        return self.overrides.get("weight_decay", 0) is None

    @property
    def is_in_global_norm(self) -> bool:
        """Whether `global_clipnorm` applies to this weight."""
        return CLIP_THRESHOLD.is_enabled(self.get("global_clipnorm"))


class WeightOptions:
    """The overrides of one optimizer and, once it is built, the options of each weight.

    Attributes:
        overrides: The calls so far, in order. A later one takes precedence.
        variables: The weights, once the optimizer is built.
        config_weights: The weights that the selectors' `config_indices` refer to, if known.
        matrix_selection: The weights that Muon selected, here or before the config was saved.
        uses_global_clipnorm: Whether `global_clipnorm` applies to any weight.
    """

    def __init__(self) -> None:
        self.overrides: list[WeightOverride] = []
        self.variables: Sequence[Variable] = ()
        self.config_weights: list[WeightIdentity] | None = None
        self.matrix_selection: RecordedSelection | None = None
        self.uses_global_clipnorm = False
        self._config_matches: Matches | None = None
        self._defaults: OptionValues = {"l2": 0.0, "coupled_decay": 0.0, "learning_rate_scale": 1.0}
        self._rows: list[ResolvedOptions] = []
        self._layout_hash = ""
        self._table: HostArray | None = None
        # The table's cells that are evaluated in every step, as (row, column), with their sources.
        self._dynamic_cells: dict[tuple[int, int], object] = {}

    def add_override(self, override: WeightOverride) -> None:
        if override.is_exclusion:
            # As in Keras, exclusions replace the earlier ones.
            self._remove_exclusions()
        self.overrides.append(override)

    def resolve(
        self, variables: Sequence[Variable], inherited: OptionValues
    ) -> list[ResolvedOptions]:
        """Returns the options of each variable, given the attributes that they inherit."""
        matches = None
        if self.config_weights is not None:
            current = identify_weights(variables)
            matches = match_weights(self.config_weights, current, trusts_paths=True)
        self._select_weights(variables, matches)
        self._defaults.update(inherited)
        self._rows = [ResolvedOptions(self._defaults) for _ in variables]
        self._apply_overrides()
        return self._rows

    def create_table(self) -> tf.Variable:
        """Creates the variable that holds the resolved options, in the current strategy scope."""
        self._table = HostArray("weight_options", self._compute_table())
        return self._table.variable

    def set_default(self, name: str, value: Hyperparameter | None) -> None:
        """Follows an assignment to an attribute of the optimizer that options inherit."""
        self._defaults[name] = value
        assert self._table is not None
        mask = np.zeros((len(self._rows), len(OPTION_COLUMNS)), bool)
        if not is_dynamic(value):
            for option, column in OPTION_COLUMNS.items():
                mask[:, column] = [row.inherits_from(option, name) for row in self._rows]
        self._table.assign(self._compute_table(), mask)

    def get_exclusions(self) -> WeightSelector:
        """Returns the weights that are excluded from decay, by index."""
        indices = [i for i, row in enumerate(self._rows) if row.is_excluded_from_decay]
        return WeightSelector(indices=indices, layout_hash=self._layout_hash)

    def get_indexed_weights(self) -> list[WeightIdentity] | None:
        """Returns the weights that the selectors' `indices` refer to, if known."""
        return identify_weights(self.variables) if self._layout_hash else self.config_weights

    def restore_exclusions(self, saved: WeightSelector, matches: Matches | None = None) -> None:
        """Applies saved exclusions, unless the optimizer has its own.

        Args:
            saved: The result of `get_exclusions` for the saved optimizer.
            matches: The saved index of each weight. Without it, the layouts must be equal.
        """
        selectors = [override.selector for override in self.overrides if override.is_exclusion]
        if any(x.patterns or x.paths or x.keys for x in selectors):
            return
        if matches is not None:
            excluded = set(saved.indices or ())
            indices = sorted(index for index in matches if matches[index] in excluded)
            saved = WeightSelector(indices=indices, layout_hash=self._layout_hash)
        elif self._layout_hash not in ("", saved.layout_hash):
            return
        self._remove_exclusions()
        self.overrides.insert(0, WeightOverride(saved))
        if self._layout_hash:
            self._apply_overrides()
            self._refresh_table()

    def update_matches(self, saved: Sequence[WeightIdentity], matches: Matches) -> None:
        """Selects again if `saved` are the config's weights and `matches` corrects their paths.

        `resolve` runs before a file's weights are loaded, so it cannot compare their digests.
        """
        if not self.variables or saved != self.config_weights or matches == self._config_matches:
            return
        self._select_weights(self.variables, matches)
        self._apply_overrides()
        self._refresh_table()

    def read_table(self, call_count: tf.Tensor) -> tf.Tensor:
        """Returns this step's float64 table, with a row per weight and the `OPTION_COLUMNS`."""
        assert self._table is not None
        table = self._table.read()
        if not self._dynamic_cells:
            return table
        # Evaluate each source once, however many cells share it.
        sources = {id(source): source for source in self._dynamic_cells.values()}
        values = tf.stack([evaluate_hyperparameter(x, call_count) for x in sources.values()])
        index_by_id = {source_id: i for i, source_id in enumerate(sources)}
        indices = np.array([index_by_id[id(source)] for source in self._dynamic_cells.values()])
        return tf.tensor_scatter_nd_update(
            table, np.array(list(self._dynamic_cells)), tf.gather(values, indices)
        )

    def _select_weights(self, variables: Sequence[Variable], matches: Matches | None) -> None:
        layout_hash = compute_layout_hash(variables)

        def select_indices(override: WeightOverride) -> list[int] | None:
            selector = override.selector
            is_matched = matches is not None and selector.config_indices is not None
            if selector.layout_hash == layout_hash and not is_matched:
                return selector.indices
            return selector.select_indices(variables, matches, is_exclusion=override.is_exclusion)

        # Select for all overrides before changing any, because a selection can raise.
        selections = list(map(select_indices, self.overrides))
        for override, indices in zip(self.overrides, selections, strict=True):
            override.selector.indices, override.selector.layout_hash = indices, layout_hash
        self.variables, self._layout_hash, self._config_matches = variables, layout_hash, matches

    def _remove_exclusions(self) -> None:
        self.overrides = [override for override in self.overrides if not override.is_exclusion]

    def _apply_overrides(self) -> None:
        for row in self._rows:
            row.overrides.clear()
        for override in self.overrides:
            values = {"weight_decay": None} if override.options is None else override.options
            for index in override.selector.indices or ():
                self._rows[index].overrides.update(values)

    def _refresh_table(self) -> None:
        if self._table is not None:
            self._table.assign(self._compute_table())

    def _compute_table(self) -> np.ndarray:
        """Returns the constant cells, and records the dynamic ones for `read_table`."""
        table = np.zeros((len(self._rows), len(OPTION_COLUMNS)))
        self._dynamic_cells = {}
        for index, row in enumerate(self._rows):
            for name, column in OPTION_COLUMNS.items():
                value = row.get(name)
                if isinstance(value, float | int):
                    table[index, column] = value
                elif value is not None:
                    self._dynamic_cells[index, column] = value
            # The gradient of `l2 * w**2` is a coupled decay of `2 * l2`.
            table[index, Option.COUPLED_DECAY] += 2 * cast(float, row.get("l2"))
        self.uses_global_clipnorm = any(row.is_in_global_norm for row in self._rows)
        return table
