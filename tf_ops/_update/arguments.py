"""Validates the arguments of the public update ops, and converts them to step operands."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from tf_ops import step
from tf_ops.step import TensorLike

type OneOrList[T] = T | Sequence[T]
type OptionalGradient = TensorLike | tf.IndexedSlices | None
# The weight, then its slots, and then its gradient.
type TensorRow = list[tf.Tensor | None]


def _split_by_weight(arguments: dict[str, object]) -> tuple[bool, list[tuple[object, ...]]]:
    """Returns whether the first of `arguments` is a list, and the arguments of each weight."""
    (first_name, first), *others = arguments.items()
    # A list of numbers is the value of one tensor, not a list of weights.
    if not isinstance(first, list | tuple) or not all(
        hasattr(x, "shape") and not isinstance(x, np.generic) for x in first
    ):
        return False, [tuple(arguments.values())]
    columns = [first]
    for name, value in others:
        if not isinstance(value, list | tuple) or len(value) != len(first):
            received = f"{len(value)} items" if isinstance(value, list | tuple) else type(value)
            raise ValueError(
                f"`{name}` must be a list as long as `{first_name}`, which has {len(first)} items. "
                f"Received {received}."
            )
        columns.append(value)
    return True, list(zip(*columns, strict=True))


def _unwrap_variable(name: str, value: object) -> tf.Variable:
    # A `keras.Variable` holds a `tf.Variable` as its `value`.
    variable = value if isinstance(value, tf.Variable) else getattr(value, "value", None)
    if not isinstance(variable, tf.Variable):
        raise TypeError(f"`{name}` must be a variable or a list of them. Received {type(value)}.")
    return variable


def _validate_operand(
    name: str,
    operand: tf.Tensor | tf.Variable,
    weight: tf.Tensor | tf.Variable,
    *,
    allow_float32: bool,
) -> None:
    """Checks `operand` against `weight`. `allow_float32` applies to a half-precision `weight`."""
    if not weight.shape.is_compatible_with(operand.shape):
        raise ValueError(f"`{name}` has shape {operand.shape}, but `var` has shape {weight.shape}.")
    if operand.dtype == weight.dtype:
        return
    is_promoted = allow_float32 and weight.dtype.size == 2 and operand.dtype == tf.float32
    if not is_promoted:
        raise TypeError(f"`{name}` is {operand.dtype.name}, but `var` is {weight.dtype.name}.")


def _convert_number(name: str, value: TensorLike) -> float:
    array = np.asarray(value)
    # NumPy reports the kind of bfloat16 as "V".
    if array.shape or array.dtype.kind not in "fiuV":
        raise ValueError(f"`{name}` must be a scalar number. Received {value!r}.")
    return float(array)


def convert_scalar(
    name: str, value: TensorLike, use_float64: bool, *, is_decay_rate: bool = False
) -> step.Number:
    """Validates a scalar argument, and returns it as a Python float or a tensor.

    Args:
        name: The name of the argument.
        value: The argument.
        use_float64: Whether a Python number keeps its precision. Otherwise it is rounded to
            float32, as TensorFlow's ops round it to the variable's dtype.
        is_decay_rate: Whether a Python number must be in [0, 1).
    """
    if type(value) is float or not tf.is_tensor(value):
        number = value if type(value) is float else _convert_number(name, value)
        if is_decay_rate and not 0 <= number < 1:
            raise ValueError(f"`{name}` must be in [0, 1). Received {value!r}.")
        return number if use_float64 else float(np.float32(number))
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank is None:
        return tf.ensure_shape(tensor, [], name=name)
    if tensor.shape.rank or not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise ValueError(
            f"`{name}` must be a scalar number. "
            f"Received {tensor.dtype.name} of shape {tensor.shape}."
        )
    return tensor


def create_entries(
    rule: step.RuleSpec, arguments: dict[str, object], *, lazy: bool
) -> list[step.Entry]:
    """Returns an entry for each weight that has a gradient.

    Args:
        rule: The update rule.
        arguments: By name: the weights, the leading slots of `rule`, and then the gradients.
        lazy: Whether a sparse gradient updates only its own rows.
    """
    weight_argument, *slot_arguments, _ = arguments
    entries = []
    for weight_value, *slot_values, gradient_value in _split_by_weight(arguments)[1]:
        weight = _unwrap_variable(weight_argument, weight_value)
        slots = {}
        for index, argument in enumerate(slot_arguments):
            slot = slots[rule.slot_names[index]] = _unwrap_variable(argument, slot_values[index])
            _validate_operand(argument, slot, weight, allow_float32=True)
        if gradient_value is not None:
            name = getattr(weight_value, "path", weight.name)
            gradient = step.validate_gradient(cast("TensorLike", gradient_value), weight, name)
            entries.append(step.Entry(name, weight, gradient, slots, lazy=lazy))
    summed = step.coalesce_gradients(
        [x.gradient for x in entries], [x.weight for x in entries], [x.name for x in entries]
    )
    for entry, gradient in zip(entries, summed, strict=True):
        entry.gradient = gradient
    return entries


def split_dense_arguments(
    arguments: dict[str, object],
) -> tuple[list[tf.Variable], list[tf.Tensor]] | None:
    """Returns each weight followed by its slots, and the gradients, if those are all tensors.

    Args:
        arguments: By name: the weights, their slots, and then their gradients.
    """
    _, rows = _split_by_weight(arguments)
    gradients = [row[-1] for row in rows if isinstance(row[-1], tf.Tensor)]
    if not rows or len(gradients) < len(rows):
        return None
    variables = [
        _unwrap_variable(name, value)
        for row in rows
        for name, value in zip(arguments, row[:-1], strict=False)
    ]
    return variables, gradients


def require_distinct_variables(rule: step.RuleSpec, entries: Sequence[step.Entry]) -> None:
    seen_ids = set()
    for entry in entries:
        for variable in entry.list_variables(rule):
            if id(variable) in seen_ids:
                raise ValueError(f"Variable '{variable.name}' is passed more than once.")
            seen_ids.add(id(variable))


def create_tensor_rows(arguments: dict[str, object]) -> tuple[bool, list[TensorRow]]:
    """Returns whether the weights are a list, and the validated tensors of each weight.

    Args:
        arguments: By name: the weights, their slots, and then their gradients.
    """
    is_list, value_rows = _split_by_weight(arguments)
    _, *operand_names = arguments
    rows = []
    for weight_value, *operand_values in value_rows:
        weight = tf.convert_to_tensor(weight_value)
        if not weight.dtype.is_floating:
            raise TypeError(
                f"`var` must be of a floating-point type. Received {weight.dtype.name}."
            )
        operands = [
            None if value is None else tf.convert_to_tensor(value, dtype_hint=weight.dtype)
            for value in operand_values
        ]
        for name, operand in zip(operand_names, operands, strict=True):
            if operand is not None:
                _validate_operand(name, operand, weight, allow_float32=False)
        rows.append([weight, *operands])
    return is_list, rows
