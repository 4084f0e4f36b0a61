"""Everything that an optimizer holds for one weight."""

import dataclasses
import functools

import keras
import tensorflow as tf

from keras_opt._compat.variables import Variable, is_mirrored, unwrap_variable
from keras_opt._config.weight_options import ResolvedOptions
from tf_ops.step import RuleSpec, Signature, get_gradient_signature


@dataclasses.dataclass(eq=False)
class WeightState:
    """A variable that the optimizer was built on, with its rule, options and state.

    Two instances are equal if they have the same `index`.

    Attributes:
        variable: The weight.
        path: The weight's name in messages.
        index: Its index in the list passed to `build`, which is its row in the options table.
        rule: Its update rule.
        options: Its options.
        state_dtype: The reduced precision requested for its slots, if any.
        is_lazy: Whether a sparse gradient updates only the rows that it contains.
        is_overwritten: Whether a step assigns the gradient to it instead of applying `rule`.
        slots: The slots of `rule` that are in use, by name.
        accumulator: The sum of its gradients since the last update, under gradient accumulation.
        average: Its exponential moving average, under `use_ema`.
        master: Its float32 copy or its int8 correction, if it is float16 or bfloat16.
        average_master: The same for `average`, if there is a `master`.
        master_weight_bits: The precision in which it is kept if it is float16 or bfloat16, or else
            `None`. With 16 it has no `master`.
    """

    variable: Variable
    path: str
    index: int
    rule: RuleSpec
    options: ResolvedOptions
    state_dtype: str | None
    is_lazy: bool
    is_overwritten: bool
    slots: dict[str, keras.Variable] = dataclasses.field(default_factory=dict)
    accumulator: keras.Variable | None = None
    average: keras.Variable | None = None
    master: tf.Variable | None = None
    average_master: tf.Variable | None = None
    master_weight_bits: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightState) and self.index == other.index

    def __hash__(self) -> int:
        return self.index

    @property
    def is_excluded_from_decay(self) -> bool:
        return self.options.is_excluded_from_decay

    @functools.cached_property
    def gradient_signature(self) -> Signature | None:
        """The dtype and shape of a gradient that needs no conversion or further check."""
        return get_gradient_signature(unwrap_variable(self.variable))

    def bind_variable(self, variable: Variable) -> WeightState:
        """Returns this state with `variable`, the object passed to `apply`, as its weight.

        A variable that is an argument of a `tf.function` is a different object in each trace.
        """
        if (
            variable is self.variable
            or is_mirrored(self.variable)
            or unwrap_variable(variable) is unwrap_variable(self.variable)
        ):
            return self
        return dataclasses.replace(self, variable=variable)

    def get_average_pairs(self) -> list[tuple[Variable, Variable]]:
        """Returns `(variable, average)` and `(master, average_master)`, where they exist."""
        pairs = (self.variable, self.average), (self.master, self.average_master)
        return [(value, average) for value, average in pairs if average is not None]
