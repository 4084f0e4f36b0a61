"""Interprets the state of a stock optimizer that chose other rules for some weights."""

from collections.abc import Sequence

from keras_opt._state.saved_state import SavedState, StateKey, get_role, number_keys
from keras_opt._state.serialization import FusedState
from keras_opt._state.variable_values import get_value_shape


def find_stock_keys(saved: SavedState, state: FusedState) -> list[StateKey | None] | None:
    """Returns the keys of a stock optimizer's state, if it gave some weights another rule.

    The slots of those weights have no key. The result is `None` for state of any other layout.
    """
    store, variables = state.store, state.layout.variables
    saved_shapes = [value.shape for value in saved.variables]
    if not store.stock_rules or saved_shapes == list(map(get_value_shape, variables)):
        return None
    rules = {weight.index: weight.rule for weight in store.weights}
    keys: list[StateKey | None] = []
    shapes = []
    for variable, key in zip(variables, number_keys(map(get_role, variables)), strict=True):
        saved_keys: Sequence[StateKey | None] = [key]
        if key.weight_index is not None:
            rule, stock_rule = rules[key.weight_index], store.stock_rules[key.weight_index]
            if rule.name != stock_rule.name and key.name in rule.slot_names:
                # Keras creates the slots of one weight together.
                saved_keys = [None] * len(stock_rule.slots) * (key.name == rule.slot_names[0])
        keys += saved_keys
        shapes += [get_value_shape(variable)] * len(saved_keys)
    return keys if shapes == saved_shapes else None
