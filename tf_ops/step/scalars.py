"""The scalar operands of a step, and the numeric types that they use."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tf_ops._runtime import dispatch
from tf_ops.step.abi import Action, Scalar
from tf_ops.step.rules import RuleSpec

type Number = float | tf.Tensor
type Operand = dispatch.Operand
type TensorLike = tf.Tensor | tf.Variable | npt.ArrayLike

_get_fields_in_abi_order = operator.attrgetter(*(scalar.name.lower() for scalar in Scalar))


class Scalars(NamedTuple):
    """The decision and the hyperparameters that all rules share. Each field may be a tensor.

    Attributes:
        action: An `Action`.
        unscale: The factor that each gradient is multiplied by first.
        accumulation_steps: The number of gradients that an update averages.
        clip_value: The bound on the magnitude of each gradient element, or zero for no bound.
        learning_rate: The learning rate, before any per-weight scale.
        step_count: The seed of stochastic rounding.
        average_momentum: The momentum of the weights' moving average.
        overwrite_with_average: Nonzero if the average replaces the weight after this update.
    """

    action: Number = Action.UPDATE
    unscale: Number = 1.0
    accumulation_steps: Number = 1.0
    clip_value: Number = 0.0
    learning_rate: Number = 0.0
    step_count: Number = 0.0
    average_momentum: Number = 0.0
    overwrite_with_average: Number = 0.0

    def to_list(self, rule: RuleSpec, arguments: Mapping[str, Number]) -> list[Number]:
        """Returns these fields and then the `arguments` of `rule`, in the kernel's order."""
        if arguments.keys() != set(rule.arguments):
            raise ValueError(
                f"Rule {rule.name} expects the arguments {rule.arguments}. "
                f"Received: {tuple(arguments)}"
            )
        return [*_get_fields_in_abi_order(self), *[arguments[name] for name in rule.arguments]]

    def pack(self, rule: RuleSpec, arguments: Mapping[str, Number]) -> Operand:
        """Returns the `scalars` operand of the Apply and Update kernels."""
        return pack_vector(self.to_list(rule, arguments))


def pack_vector(values: Sequence[Number]) -> Operand:
    """Returns `values` as a float64 vector, which is a NumPy array if none of them is a tensor."""
    if all(isinstance(value, (float, int)) for value in values):
        return np.array(values, np.float64)
    # In eager mode, the op converts an array in a fraction of the time that `tf.constant` takes.
    return tf.raw_ops.Pack(
        values=[np.float64(x) if isinstance(x, float | int) else as_float64(x) for x in values]
    )


def as_float64(value: TensorLike) -> tf.Tensor:
    """Casts `value` to float64. `tf.cast` alone would round a Python number to float32 first."""
    if isinstance(value, float | int):
        return tf.constant(float(value), tf.float64)
    return tf.cast(value, tf.float64)


def get_compute_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype of arithmetic on the floating-point or complex `dtype`."""
    return dtype if dtype in (tf.float64, tf.complex64, tf.complex128) else tf.float32


def replace_zero_epsilon(
    epsilon: Number, dtype: tf.DType, *, is_added_to_root: bool, replacement_scale: float = 1
) -> Number:
    """The equivalent of `GetNonzeroEpsilon` and `GetNonzeroRootEpsilon` in the kernels.

    Args:
        epsilon: A number or a float64 tensor. The derivative with respect to it is always 1.
        dtype: The compute dtype. An `epsilon` below its smallest normal number counts as zero.
        is_added_to_root: Whether the replacement is the square root of that number, or the number.
        replacement_scale: A factor of the replacement.
    """
    min_normal = float(np.finfo(dtype.as_numpy_dtype).smallest_normal)
    replacement = (min_normal**0.5 if is_added_to_root else min_normal) * replacement_scale
    if not tf.is_tensor(epsilon):
        return replacement if abs(epsilon) < min_normal else epsilon
    is_zero = tf.cast(tf.abs(epsilon) < min_normal, tf.float64)
    return epsilon + replacement * is_zero
