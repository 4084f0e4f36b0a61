"""Loads the state of a row-wise rule into the same rule with one value for each element.

`assign_values` converts in the other direction.
"""

import dataclasses

import keras
import numpy as np

from keras_opt._state.saved_state import SavedState, StateKey
from keras_opt._state.slot_formats import get_slot_origin
from keras_opt._state.variable_values import LazyValue
from tf_ops import step

_PER_ELEMENT_RULE_NAMES = {rule.name: name for name, rule in step.ROWWISE_RULES.items()}


def are_rules_compatible(first_name: str, second_name: str) -> bool:
    """Returns whether the two rules are equal, or one is the row-wise form of the other."""
    return len({_PER_ELEMENT_RULE_NAMES.get(x, x) for x in (first_name, second_name)}) == 1


def expand_row_slot(
    value: LazyValue, variable: keras.Variable, saved: SavedState, key: StateKey | None
) -> LazyValue:
    """Repeats `value` over each row if it is a row slot and `variable` is per element.

    Args:
        value: One of the values of `saved`.
        variable: The variable that receives the value.
        saved: The saved state.
        key: The key of `value` in `saved`.
    """
    origin, saved_index = get_slot_origin(variable), None if key is None else key.weight_index
    if origin is None or origin.reduced_axes or saved.manifest is None or saved_index is None:
        return value
    shape = origin.weight_shape
    is_rowwise = saved.manifest.weight_rules[saved_index] in _PER_ELEMENT_RULE_NAMES
    if not is_rowwise or value.is_int8 or value.shape != shape[:1]:
        return value
    column_shape = shape[:1] + (1,) * (len(shape) - 1)
    return dataclasses.replace(
        value, shape=shape, read=lambda: np.broadcast_to(value.read().reshape(column_shape), shape)
    )
