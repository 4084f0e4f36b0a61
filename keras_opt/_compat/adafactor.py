"""Fills the private slot lists of Keras's Adafactor, whose names are checkpoint keys."""

from collections.abc import Sequence

import keras
from keras.src.utils.tracking import is_tracking_enabled

from keras_opt._compat.optimizer_attributes import is_tracked
from keras_opt._compat.overrides import is_overridden
from keras_opt._compat.variables import Variable, get_variable_path
from tf_ops.step import FACTORED_ADAFACTOR, RuleSpec

# The attributes that list the row and column moments, and a placeholder for each vector.
FACTOR_LISTS = "_r", "_c"


class AdafactorBuilder(keras.optimizers.Adafactor):
    """Creates the variables of Keras's Adafactor, except the full-size velocity of a matrix."""

    _r: list[keras.Variable | None]
    _c: list[keras.Variable | None]
    _v: list[keras.Variable | None]

    def build(self, var_list: Sequence[Variable]) -> None:
        super(keras.optimizers.Adafactor, self).build(var_list)
        # An override may be a copy of Keras's method, which writes the velocity and reads it back.
        has_all_velocities = is_overridden(self, "update_step")
        self._r, self._c, self._v = [], [], []
        for variable in var_list:
            is_factored = self._get_weight_rule(variable).is_factored
            is_trained = not self._overwrite_variable_with_gradient(variable)
            for slots, name in zip((self._r, self._c), FACTORED_ADAFACTOR.slot_names, strict=True):
                if is_factored and is_trained:
                    slots.append(self.add_variable_from_reference(variable, name))
                else:
                    slots.append(None if is_factored else self._add_placeholder(variable, name))
            has_velocity = is_trained and (has_all_velocities or not is_factored)
            self._v.append(
                self.add_variable_from_reference(variable, "velocity") if has_velocity else None
            )

    def _add_placeholder(self, variable: Variable, name: str) -> keras.Variable | None:
        """Adds the unused scalar that Keras lists for a vector, unless a wrapper is the caller."""
        if not is_tracking_enabled():
            return None
        name = f"{get_variable_path(variable)}_{name}".replace("/", "_").replace(":", "_")
        return self.add_variable((), dtype="int32", name=name)

    def _get_weight_rule(self, variable: Variable) -> RuleSpec:
        raise NotImplementedError

    def _get_slots(self, variable: Variable) -> tuple[keras.Variable | None, ...]:
        """Returns the row velocity, the column velocity and the velocity of `variable`."""
        index = self._get_variable_index(variable)
        return self._r[index], self._c[index], self._v[index]


def has_unlisted_placeholders(optimizer: keras.Optimizer) -> bool:
    """Returns whether `optimizer` is an Adafactor that a wrapper built on at least one vector."""
    if not isinstance(optimizer, keras.optimizers.Adafactor) or not optimizer.built:
        return False
    pairs = zip(optimizer._trainable_variables, optimizer._r, strict=True)
    placeholders = [slot for variable, slot in pairs if len(variable.shape) < 2]
    return bool(placeholders) and not is_tracked(optimizer, placeholders[0])
