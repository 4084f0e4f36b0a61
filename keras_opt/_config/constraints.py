"""The values that each argument of an optimizer accepts."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from keras_opt._compat.variables import Variable, unwrap_variable
from keras_opt._config.foreign_sources import adapt_source

type Schedule = keras.optimizers.schedules.LearningRateSchedule
# A number, or a source that is evaluated in every step.
type Hyperparameter = float | Variable | Schedule | Callable[[], float | tf.Tensor]


def is_dynamic(value: object) -> bool:
    """Returns whether a validated hyperparameter is a variable, a schedule or a callable."""
    return not (value is None or isinstance(value, float | int))


def _convert_to_array(name: str, value: object) -> np.ndarray:
    if tf.is_symbolic_tensor(value):
        if (constant := tf.get_static_value(value)) is None:
            raise ValueError(
                f"`{name}` cannot be a tensor that a `tf.function` computes. Set it to a "
                f"`tf.Variable`, and assign the tensor to that. Received: {name}={value!r}"
            )
        return np.asarray(constant)
    return np.asarray(value)


def validate_boolean(name: str, value: object) -> bool:
    """Returns a boolean, 0, 1 or `None` as a `bool`. Python would take "false" as true."""
    array = _convert_to_array(name, False if value is None else value)
    if array.shape != () or array.dtype.kind not in "biuf" or array not in (0, 1):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(array)


def _validate_epsilon_form(name: str, value: object) -> object:
    if not isinstance(value, str) or value not in ("keras", "paper"):
        raise ValueError(f'`{name}` must be "keras" or "paper". Received: {name}={value!r}')
    return value


@dataclasses.dataclass(frozen=True)
class Constraint:
    """The valid values of a hyperparameter.

    Attributes:
        description: Completes the error message "`name` must be ...".
        predicate: Returns whether a number is valid.
        is_optional: Whether `None` is valid.
        zero_disables: Whether 0 turns the feature off, as `None` does.
        is_integer: Whether the value must be a constant integer.
        is_constant: Whether the value must be a number, because no step evaluates it.
    """

    description: str
    predicate: Callable[[float], bool]
    is_optional: bool = False
    zero_disables: bool = False
    is_integer: bool = False
    is_constant: bool = False

    def validate(self, name: str, value: object) -> Hyperparameter | None:
        """Returns `value` as a Python number, `tf.Variable`, schedule, callable or `None`."""
        if value is None and self.is_optional:
            return None
        value = unwrap_variable(value)
        if not (self.is_integer or self.is_constant):
            source = adapt_source(value)
            if callable(source) or (isinstance(source, tf.Variable) and source.shape == ()):
                return source
        if self.is_constant and isinstance(value, tf.Variable):
            raise ValueError(
                f"`{name}` must be a number, because no step would read a later value of a "
                f"variable. Received: {name}={value!r}"
            )
        array = _convert_to_array(name, value)
        # NumPy reports bfloat16 as kind "V".
        if array.shape == () and array.dtype.kind in "fiuV":
            number = float(array)
            if self.predicate(number) and (not self.is_integer or number.is_integer()):
                return int(number) if self.is_integer else number
        raise ValueError(f"`{name}` must be {self.description}. Received: {name}={value!r}")

    def is_enabled(self, value: object) -> bool:
        """Returns whether a validated `value` turns the hyperparameter's feature on."""
        return value is not None and (is_dynamic(value) or not self.zero_disables or value != 0)


FINITE = Constraint("a finite number", math.isfinite)
POSITIVE = Constraint("a positive number", lambda x: 0 < x < math.inf)
NON_NEGATIVE = Constraint("a non-negative number", lambda x: 0 <= x < math.inf)
NON_POSITIVE = Constraint("negative or zero", lambda x: -math.inf < x <= 0)
BETA = Constraint("a number in [0, 1)", lambda x: 0 <= x < 1)
UNIT_INTERVAL = Constraint("a number in [0, 1]", lambda x: 0 <= x <= 1)
MOMENTUM = dataclasses.replace(UNIT_INTERVAL, zero_disables=True)
CLIP_THRESHOLD = Constraint(
    "a non-negative number", lambda x: x >= 0, is_optional=True, zero_disables=True
)
POSITIVE_INTEGER = Constraint("a positive integer", lambda x: x >= 1, is_integer=True)
_OPTIONAL_COUNT = Constraint(
    "an integer >= 1", lambda x: x >= 0, is_optional=True, zero_disables=True, is_integer=True
)

# The numeric arguments of Keras's base optimizer, other than `learning_rate`.
BASE_HYPERPARAMETERS: Mapping[str, Constraint] = {
    "weight_decay": dataclasses.replace(FINITE, is_optional=True),
    "clipnorm": CLIP_THRESHOLD,
    "clipvalue": CLIP_THRESHOLD,
    "global_clipnorm": CLIP_THRESHOLD,
    "loss_scale_factor": dataclasses.replace(POSITIVE, is_optional=True),
    "ema_momentum": dataclasses.replace(UNIT_INTERVAL, is_optional=True),
    "ema_overwrite_frequency": _OPTIONAL_COUNT,
    "gradient_accumulation_steps": dataclasses.replace(
        _OPTIONAL_COUNT, description="an integer >= 2", predicate=lambda x: x == 0 or x >= 2
    ),
}

# At most one of these may be set.
CLIP_ATTRIBUTES = "clipnorm", "clipvalue", "global_clipnorm"

# Takes an argument's name and value, and returns the value to store or raises a ValueError.
type Validator = Callable[[str, object], object]

# The arguments that are not hyperparameters, on whichever optimizers have them.
CONSTANT_VALIDATORS: Mapping[str, Validator] = {
    **dict.fromkeys(
        ("amsgrad", "centered", "lazy", "nesterov", "rowwise", "skip_nonfinite", "use_ema"),
        validate_boolean,
    ),
    "epsilon_form": _validate_epsilon_form,
    "initial_accumulator_value": dataclasses.replace(NON_NEGATIVE, is_constant=True).validate,
}
