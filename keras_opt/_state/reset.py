"""Assigns the values that `build` gave to an optimizer's state."""

import contextlib
import warnings
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from keras_opt._compat.distribute import assign_to_all_replicas
from keras_opt._compat.variables import Variable, get_variable_key, unwrap_variable
from keras_opt._state.serialization import FusedState
from keras_opt._state.slot_formats import (
    Int8Format,
    get_compute_dtype_name,
    get_int8_format,
    get_slot_origin,
)
from keras_opt._state.slot_store import MOMENTUM_PRODUCT
from keras_opt._state.variable_values import get_value_shape
from tf_ops.step import FACTORED_ADAFACTOR

type InitialValue = Callable[..., tf.Tensor]

# The attribute of a Keras variable in which `add_variable` records its initializer.
INITIALIZER_ATTRIBUTE = "state_initializer"


def initialize_variable(variable: Variable, initializer: InitialValue = tf.zeros) -> None:
    """Assigns `initializer(shape, dtype)` to every replica's copy, in the variable's format."""
    target, int8_format = unwrap_variable(variable), get_int8_format(variable)
    is_floating = int8_format is not None or target.dtype.is_floating
    dtype = get_compute_dtype_name(target) if is_floating else target.dtype.name
    # XLA cannot compile the int8 encoder, so a traced function captures its result.
    with tf.init_scope() if isinstance(int8_format, Int8Format) else contextlib.nullcontext():
        value = initializer(get_value_shape(variable), dtype)
        value = tf.cast(value, target.dtype) if int8_format is None else int8_format.encode(value)
    assign_to_all_replicas(target, value)


def reset_statistics(state: FusedState) -> None:
    statistics = state.statistics
    for variable in statistics.grad_norm, statistics.skipped_steps, statistics.has_average:
        initialize_variable(variable)


def _get_initializer(variable: keras.Variable) -> InitialValue | None:
    if (origin := get_slot_origin(variable)) is not None:
        return origin.initializer
    # Adafactor lists two unused scalars for each vector, as Keras does.
    if variable.shape == () and variable.name.endswith(FACTORED_ADAFACTOR.slot_names):
        return tf.zeros
    return getattr(variable, INITIALIZER_ATTRIBUTE, None)


def reset_variables(
    state: FusedState, call_counter: keras.Variable, hyperparameters: Sequence[object]
) -> None:
    """Initializes all of an optimizer's variables again, other than its `hyperparameters`."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "`reset_state` cannot run in a `tf.compat.v1` graph. Run the initializers of the "
            "optimizer's variables in the session instead."
        )
    layout = state.layout
    # The variables that Keras lacks, such as the masters, are zero after `build`.
    defaults: dict[object, InitialValue] = {
        get_variable_key(x): tf.zeros for x in (call_counter, *layout.extra_variables)
    }
    if (product := state.store.scalars.get(MOMENTUM_PRODUCT)) is not None:
        defaults[get_variable_key(product)] = tf.ones
    for variable in [*layout.variables, *layout.extra_variables]:
        if initializer := _get_initializer(variable) or defaults.get(get_variable_key(variable)):
            initialize_variable(variable, initializer)
        elif not any(variable is x for x in hyperparameters):
            warnings.warn(
                f"`reset_state` leaves '{variable.path}' unchanged, because its initial value is "
                "unknown. Create it with `add_variable`, or override `reset_state`.",
                stacklevel=3,
            )
    reset_statistics(state)
    layout.pending = None
    state.skip_reporter.reset_baseline()
