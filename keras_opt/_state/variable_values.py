"""Reads and writes `optimizer.variables` in the shapes that stock Keras uses."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from keras_opt._compat.distribute import assign_to_all_replicas
from keras_opt._compat.saving import VariableAlias
from keras_opt._compat.variables import Variable, unwrap_variable
from keras_opt._state.factored_state import ReconstructedVelocity, insert_reconstructed_velocities
from keras_opt._state.slot_formats import get_int8_format, get_slot_origin


@dataclasses.dataclass(frozen=True)
class LazyValue:
    """An array that is read on demand, so that a load holds one array at a time.

    Attributes:
        shape: The array's shape.
        is_int8: Whether it is a packed int8 slot.
        read: Returns the array.
    """

    shape: tuple[int, ...]
    is_int8: bool
    read: Callable[[], np.ndarray]


def describe_array(value: npt.ArrayLike | Variable | LazyValue) -> LazyValue:
    """Returns `value` as a `LazyValue`."""
    if isinstance(value, LazyValue):
        return value
    array = np.asarray(value)
    return LazyValue(array.shape, array.dtype == np.int8, lambda: array)


def describe_variable(variable: Variable) -> LazyValue:
    """Returns the `read_value` of `variable` as a `LazyValue`."""
    return LazyValue(get_value_shape(variable), False, functools.partial(read_value, variable))


def select_stock_variables(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    """Returns the counterparts of the stock optimizer's variables, given `optimizer.variables`."""
    return insert_reconstructed_velocities(x for x in variables if not isinstance(x, VariableAlias))


def get_value_shape(variable: Variable) -> tuple[int, ...]:
    """Returns the shape of `read_value(variable)`."""
    int8_format = get_int8_format(variable)
    return tuple(variable.shape) if int8_format is None else int8_format.shape


def read_value(variable: Variable) -> np.ndarray:
    """Returns the value of `variable`, decoded if it is an int8 slot or correction."""
    int8_format = get_int8_format(variable)
    return (
        variable.numpy() if int8_format is None else int8_format.decode(unwrap_variable(variable))
    )


def _get_axes_to_average(variable: Variable, value: LazyValue) -> tuple[int, ...]:
    """Returns the axes that `variable` omits if `value` has one element for each of the weight."""
    origin = get_slot_origin(variable)
    return origin.reduced_axes if origin and value.shape == origin.weight_shape else ()


def _validate_value(variable: Variable, value: LazyValue) -> None:
    if value.is_int8:
        is_valid = get_int8_format(variable) is not None and value.shape == tuple(variable.shape)
    else:
        is_valid = value.shape == get_value_shape(variable)
        is_valid |= bool(_get_axes_to_average(variable, value))
    if not is_valid:
        raise ValueError(
            f"Cannot assign {'int8' if value.is_int8 else 'a value'} of shape {value.shape} to the "
            f"optimizer's variable '{getattr(variable, 'path', variable.name)}', which is "
            f"{tf.as_dtype(variable.dtype).name} of shape {tuple(variable.shape)}. The values "
            "belong to other weights or to another `state_dtype`, `lazy`, `rowwise` or "
            "`master_weight_bits`."
        )


def assign_value(variable: Variable, value: LazyValue) -> None:
    """Converts `value` to the format of `variable`, and assigns it to every replica's copy."""
    if isinstance(variable, ReconstructedVelocity):
        return
    array, int8_format = np.asarray(value.read()), get_int8_format(variable)
    if axes := _get_axes_to_average(variable, value):
        array = array.mean(axes, np.float64)
    if int8_format is not None and not value.is_int8:
        array = int8_format.encode(array).numpy()
    target = unwrap_variable(variable)
    assign_to_all_replicas(target, array.astype(target.dtype.as_numpy_dtype, copy=False))


def assign_values(
    variables: Sequence[Variable], values: Sequence[npt.ArrayLike | LazyValue]
) -> None:
    """Assigns `values` of any precision to `variables`. If one is invalid, none is assigned."""
    if len(values) != len(variables):
        raise ValueError(
            f"`weights` must have one value for each of the optimizer's {len(variables)} "
            f"variables. Received {len(values)}."
        )
    pairs = list(zip(variables, map(describe_array, values), strict=True))
    for variable, value in pairs:
        _validate_value(variable, value)
    for variable, value in pairs:
        assign_value(variable, value)


def set_optimizer_weights(
    variables: Sequence[keras.Variable], weights: Sequence[npt.ArrayLike]
) -> None:
    """Assigns `weights` to `optimizer.variables`, or to the counterparts of the stock ones."""
    stock_variables = select_stock_variables(variables)
    # The lengths can be equal for Adafactor, which has masters and lacks some velocities.
    own_shapes, stock_shapes = ([*map(get_value_shape, x)] for x in (variables, stock_variables))
    shapes = [np.shape(value) for value in weights]
    is_stock = len(shapes) != len(own_shapes) or own_shapes != shapes == stock_shapes
    assign_values(stock_variables if is_stock else variables, weights)
