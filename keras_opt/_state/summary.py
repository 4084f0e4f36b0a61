"""Formats the table that `optimizer.summary()` prints."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from keras_opt._compat.variables import Variable, get_variable_key, is_mirrored, unwrap_variable
from keras_opt._state.serialization import StateLayout
from keras_opt._state.slot_formats import get_slot_origin
from keras_opt._state.weight_state import WeightState

_HEADER = "Weight", "Shape", "Dtype", "Rule", "Decay", "Options", "State", "State bytes"
_EMPTY_CELL = "-"

# Each variable of one weight, with its role.
type NamedVariables = list[tuple[str, Variable]]


def _count_elements(variable: Variable) -> int:
    """Returns 0 for a variable whose shape is not fully defined."""
    return unwrap_variable(variable).shape.num_elements() or 0


def _count_bytes(variables: Iterable[Variable]) -> int:
    return sum(_count_elements(x) * unwrap_variable(x).dtype.size for x in variables)


def _format_bytes(byte_count: int) -> str:
    exponent = min(int(math.log2(max(byte_count, 1))) // 10, 3)
    scaled = f" ({byte_count / 1024**exponent:.2f} {'KMG'[exponent - 1]}iB)" if exponent else ""
    return f"{byte_count:,} bytes{scaled}"


def _format_value(value: object) -> str:
    """Formats a number, or names the source that a step evaluates."""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tf.Variable):
        return "variable"
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def _collect_state(layout: StateLayout) -> dict[int, NamedVariables]:
    """Returns the state of each weight by its index, including any that a subclass added."""
    state: dict[int, dict[object, tuple[str, Variable]]] = {}
    for variable in layout.variables:
        if (origin := get_slot_origin(variable)) is not None:
            entries = state.setdefault(origin.weight_index, {})
            entries[get_variable_key(variable)] = origin.name, variable
    for weight in layout.store.weights:
        entries = state.setdefault(weight.index, {})
        fields = {x.name: getattr(weight, x.name) for x in dataclasses.fields(weight)}
        for name, value in (fields | weight.slots).items():
            if isinstance(value, keras.Variable | tf.Variable) and value is not weight.variable:
                entries.setdefault(get_variable_key(value), (name, value))
    return {index: list(entries.values()) for index, entries in state.items()}


def _format_state(state: NamedVariables) -> str:
    """Lists the roles by dtype. A slot that omits axes of its weight also shows its shape."""
    names_by_dtype: dict[str, list[str]] = {}
    for name, variable in state:
        origin = get_slot_origin(variable)
        label = f"{name}{list(variable.shape)}" if origin and origin.reduced_axes else name
        names_by_dtype.setdefault(unwrap_variable(variable).dtype.name, []).append(label)
    return "; ".join(f"{', '.join(names)}: {dtype}" for dtype, names in names_by_dtype.items())


def _format_decay(weight: WeightState) -> str:
    if weight.is_excluded_from_decay:
        return "excluded"
    decay = weight.options.get("weight_decay")
    return "" if decay is None else _format_value(decay)


def _format_options(weight: WeightState) -> str:
    options = {"lazy": True} if weight.is_lazy else {}
    overrides = {**options, **weight.options.overrides}
    overrides.pop("weight_decay", None)
    if weight.master_weight_bits not in (None, 32):
        overrides["master_weight_bits"] = weight.master_weight_bits
    return ", ".join(f"{name}={_format_value(value)}" for name, value in overrides.items())


def _create_row(layout: StateLayout, weight: WeightState, state: NamedVariables) -> list[str]:
    variable = unwrap_variable(weight.variable)
    rule = layout.optimizer_class if weight.rule.name == layout.rule else weight.rule.name
    cells = [
        weight.path,
        "unknown" if variable.shape.rank is None else str(tuple(variable.shape)),
        variable.dtype.name,
        "overwrite" if weight.is_overwritten else rule,
        "" if weight.is_overwritten else _format_decay(weight),
        "" if weight.is_overwritten else _format_options(weight),
        _format_state(state),
        f"{_count_bytes(x for _, x in state):,}",
    ]
    return [cell or _EMPTY_CELL for cell in cells]


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
    separator = ["-" * width for width in widths]
    return [
        "  ".join([*map(str.ljust, row[:-1], widths[:-1], strict=True), row[-1].rjust(widths[-1])])
        for row in (_HEADER, separator, *rows, separator)
    ]


def format_summary(layout: StateLayout, optimizer_name: str) -> str:
    """Returns a row for each weight of a built optimizer, and the totals."""
    weights, state = layout.store.weights, _collect_state(layout)
    lines = [
        f'Optimizer: "{optimizer_name}" ({layout.optimizer_class})',
        *_format_table([_create_row(layout, x, state[x.index]) for x in weights]),
    ]
    parameter_count = sum(_count_elements(weight.variable) for weight in weights)
    weight_bytes = _count_bytes(weight.variable for weight in weights)
    state_bytes = _count_bytes(x for variables in state.values() for _, x in variables)
    lines += [
        f"Parameters: {parameter_count:,} in {len(weights):,} weights",
        f"Weights: {_format_bytes(weight_bytes)}",
        f"Optimizer state: {_format_bytes(state_bytes)}",
    ]
    if parameter_count:
        total = (2 * weight_bytes + state_bytes) / parameter_count
        lines.append(f"Bytes a parameter, with dense gradients: {total:.2f}")
    if any(is_mirrored(weight.variable) for weight in weights):
        lines.append("Each replica holds its own copy of these.")
    return "\n".join(lines)
