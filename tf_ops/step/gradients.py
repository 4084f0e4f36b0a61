"""Validates a variable's gradient, and converts it to the form that the kernels take."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_ops import _compat
from tf_ops._runtime import dispatch, xla
from tf_ops.step.abi import NO_ROW
from tf_ops.step.scalars import TensorLike, get_compute_dtype

type Gradient = tf.Tensor | tf.IndexedSlices


class SummedRows(NamedTuple):
    """A sparse gradient in which each row index occurs once.

    Both tensors are padded to the length of the original gradient, so XLA knows their shapes.

    Attributes:
        sums: The float32 or float64 sum of the values for each row, padded with zeros.
        rows: The sorted row indices, padded with `NO_ROW`.
    """

    sums: tf.Tensor
    rows: tf.Tensor


def get_check_op_name(name: str) -> str:
    """Returns a name for a TensorFlow op that checks the gradient of the variable `name`.

    The op's name is the only part of its error message that can identify the variable.
    """
    return "gradient_of_" + re.sub(r"[^A-Za-z0-9_.]", "_", name)


def _convert_values(
    values: TensorLike, variable_dtype: tf.DType, name: str, *, allow_integers: bool = False
) -> tf.Tensor:
    """Converts a gradient's `values` to a tensor whose dtype the kernels accept."""
    compute_dtype = get_compute_dtype(variable_dtype)
    if isinstance(values, tf.Tensor):
        tensor = values
    else:
        try:
            tensor = tf.convert_to_tensor(
                values, dtype_hint=None if hasattr(values, "dtype") else compute_dtype
            )
        except (TypeError, ValueError) as error:
            raise TypeError(f"The gradient of '{name}' is not a tensor: {error}") from None
    if tensor.dtype is variable_dtype:
        return tensor
    if variable_dtype.base_dtype != variable_dtype:
        raise TypeError(
            f"'{name}' is a reference variable, which a kernel cannot update. Create it with "
            "`use_resource=True`."
        )
    if not (
        tensor.dtype.is_floating
        or (tensor.dtype.is_complex and variable_dtype.is_complex)
        or (tensor.dtype.is_integer and allow_integers)
    ):
        raise TypeError(
            f"The gradient of '{name}' must be of a floating-point type, as the variable is "
            f"{variable_dtype.name}. Received {tensor.dtype.name}."
        )
    # The kernels convert half precision to float32 themselves.
    if tensor.dtype in (tf.float16, tf.bfloat16, tf.float32) and compute_dtype == tf.float32:
        return tensor
    return tf.cast(tensor, compute_dtype)


def _validate_dense_gradient(gradient: TensorLike, variable: tf.Variable, name: str) -> tf.Tensor:
    tensor, shape = _convert_values(gradient, variable.dtype, name), variable.shape
    if not shape.is_compatible_with(tensor.shape):
        raise ValueError(
            f"The gradient of '{name}' has shape {tensor.shape}, but the variable has shape "
            f"{shape}."
        )
    if tensor.shape.rank is None and shape.rank is not None:
        return tf.ensure_shape(tensor, [None] * shape.rank, get_check_op_name(name))
    return tensor


def flatten_slices(values: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `values` with one row for each index, and `indices` as an int32 or int64 vector."""
    if indices.dtype not in (tf.int32, tf.int64):
        indices = tf.cast(indices, tf.int64)
    if indices.shape.rank == 1:
        return values, indices
    row_shape = tf.shape(values, tf.int64)[tf.rank(indices) :]
    values = tf.reshape(values, tf.concat([[tf.size(indices, tf.int64)], row_shape], 0))
    return values, tf.reshape(indices, [-1])


def _validate_sparse_gradient(
    gradient: tf.IndexedSlices, variable: tf.Variable, name: str
) -> tf.IndexedSlices:
    """Returns `gradient` with a vector of indices. They may have any rank, as in `tf.gather`."""
    values = _convert_values(gradient.values, variable.dtype, name, allow_integers=True)
    indices = tf.convert_to_tensor(gradient.indices, dtype_hint=tf.int64)
    if not indices.dtype.is_integer:
        raise TypeError(
            f"The indices of the gradient of '{name}' must be integers. "
            f"Received {indices.dtype.name}."
        )
    shape = variable.shape
    if shape.rank == 0 or not values.shape.is_compatible_with(indices.shape + shape[1:]):
        raise ValueError(
            f"The sparse gradient of '{name}' must have one row of values for each index, as the "
            f"variable has shape {shape}. Received indices of shape {indices.shape} and values of "
            f"shape {values.shape}."
        )
    values, indices = flatten_slices(values, indices)
    if values.shape.rank is None:
        expected_shape = tf.TensorShape([None]) + shape[1:]
        values = tf.ensure_shape(values, expected_shape, get_check_op_name(name))
    return tf.IndexedSlices(values, indices, gradient.dense_shape)


def get_gradient_signature(variable: tf.Variable) -> _compat.Signature | None:
    """Returns the dtype and shape of a gradient that needs no `validate_gradient`."""
    if not variable.dtype.is_floating or not variable.shape.is_fully_defined():
        return None
    return variable.dtype, tuple(variable.shape)


def validate_gradient(
    gradient: TensorLike | tf.IndexedSlices,
    variable: tf.Variable,
    name: str,
    *,
    allow_complex: bool = False,
) -> Gradient:
    """Converts `gradient`, and checks its dtype and static shape against those of `variable`.

    No kernel takes a complex variable, so only a caller with another path sets `allow_complex`.
    """
    if not (variable.dtype.is_floating or (allow_complex and variable.dtype.is_complex)):
        raise TypeError(
            f"Variable '{name}' must be of a floating-point type. It is {variable.dtype.name}."
        )
    if isinstance(gradient, tf.IndexedSlices):
        return _validate_sparse_gradient(gradient, variable, name)
    return _validate_dense_gradient(gradient, variable, name)


def coalesce_gradients(
    gradients: Sequence[Gradient], variables: Sequence[tf.Variable], names: Sequence[str]
) -> list[tf.Tensor | SummedRows]:
    """Sums the duplicate rows of validated sparse gradients, and checks the range of their indices.

    All gradients with the same device and dtypes share one kernel call. Dense gradients are
    returned unchanged.

    Args:
        gradients: The results of `validate_gradient`.
        variables: The variable of each gradient.
        names: The name that error messages use for each variable.
    """
    groups: dict[tuple[str, tf.DType, tf.DType], list[int]] = {}
    for i, gradient in enumerate(gradients):
        if isinstance(gradient, tf.IndexedSlices):
            key = variables[i].device, gradient.values.dtype, gradient.indices.dtype
            groups.setdefault(key, []).append(i)
    results: dict[int, SummedRows] = {}
    for (device, _, _), group in groups.items():
        with tf.device(device):
            summed = _run_sum_rows(
                "SumRowsN",
                [[gradients[i].values for i in group], [gradients[i].indices for i in group]],
                [_encode_row_count(variables[i].shape[0]) for i in group],
                [names[i] for i in group],
            )
        results.update(zip(group, summed, strict=True))
    return [results.get(i, gradient) for i, gradient in enumerate(gradients)]


def _encode_row_count(row_count: int | None) -> int:
    return -1 if row_count is None else row_count


def _run_sum_rows(
    kernel: str,
    inputs: Sequence[tf.Tensor] | Sequence[Sequence[tf.Tensor]],
    row_count: int | Sequence[int],
    names: Sequence[str],
) -> list[SummedRows]:
    """Runs SumRows on the values and indices of one gradient, or SumRowsN on a list of each."""
    values, indices = ([x] if isinstance(x, tf.Tensor) else x for x in inputs)
    dtype = get_compute_dtype(values[0].dtype)
    outputs = dispatch.run_kernel(
        kernel,
        inputs,
        lambda: [
            *[xla.pad_to_static_size(tf.cast(x, dtype)) for x in values],
            *[xla.pad_to_static_size(tf.cast(x, tf.int64)) for x in indices],
        ],
        {
            "row_count": row_count,
            "owner": "\n".join([name.replace("\n", " ") for name in names]),
            "Tsums": dtype,
        },
    )
    sums, rows = outputs[: len(values)], outputs[len(values) :]
    if _compat.is_tracing_xla():
        for i, x in enumerate(indices):
            # Empty indices are padded with zeros, which must not count as a gradient for row zero.
            if not x.shape.is_fully_defined():
                rows[i] = tf.where(tf.size(x) > 0, rows[i], tf.constant(NO_ROW, tf.int64))
    return list(map(SummedRows, sums, rows, strict=True))


def sum_duplicate_rows(
    values: TensorLike, indices: TensorLike, row_count: int | None = None, name: str = ""
) -> SummedRows:
    """Sums the rows of `values` that share an index. The sums are differentiable.

    Args:
        values: One row for each element of `indices`.
        indices: A vector of non-negative row indices.
        row_count: The exclusive upper bound of `indices`, or None for no bound.
        name: The name that error messages use for the gradient's variable.
    """
    inputs = [tf.convert_to_tensor(values), tf.convert_to_tensor(indices)]
    return _run_sum_rows("SumRows", inputs, _encode_row_count(row_count), [name])[0]


@dispatch.register_gradient("SumRows")
def _differentiate_sum_rows(
    op: tf.Operation, sums_grad: tf.Tensor, _rows_grad: None
) -> list[tf.Tensor | None]:
    values, indices = op.inputs
    _, rows = op.outputs
    sum_indices = tf.searchsorted(rows, tf.cast(indices, tf.int64), out_type=tf.int64)
    return [tf.cast(tf.gather(sums_grad, sum_indices), values.dtype), None]
