"""The rules of the functional updates as plain TensorFlow ops.

XLA runs these instead of the Update kernel, because it can fuse them with one another and with the
ops around them. They also define the derivatives of the backward kernel.
"""

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_ops import step
from tf_ops.step import Number


@tf.custom_gradient
def _compute_square_root(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Returns `sqrt(x)`, with derivatives of zero instead of infinity where `x` is zero.

    Only the backward pass selects, because a selection splits the fusion of XLA's CPU back end.
    """

    def compute_gradient(upstream: tf.Tensor) -> tf.Tensor:
        is_zero = x == 0
        root = tf.sqrt(tf.where(is_zero, tf.ones([], x.dtype), x))
        return tf.where(is_zero, tf.zeros([], x.dtype), 0.5 * upstream / root)

    return tf.sqrt(x), compute_gradient


def _compute_adam(
    scalars: Mapping[str, Number], g: tf.Tensor, w: tf.Tensor, m: tf.Tensor, v: tf.Tensor
) -> list[tf.Tensor]:
    correction = tf.sqrt(step.as_float64(1 - scalars["beta_2_power"]))
    alpha = scalars["learning_rate"] * correction / (1 - scalars["beta_1_power"])
    one_minus_beta_1 = _round_scalar(1 - scalars["beta_1"], g.dtype)
    m += (g - m) * one_minus_beta_1
    v += (g * g - v) * _round_scalar(1 - scalars["beta_2"], g.dtype)
    numerator, nesterov = m, scalars["nesterov"]
    if tf.is_tensor(nesterov) or nesterov:
        lookahead = m * _round_scalar(scalars["beta_1"], g.dtype) + g * one_minus_beta_1
        numerator = tf.where(nesterov != 0, lookahead, m)
    epsilon = step.replace_zero_epsilon(scalars["epsilon"], g.dtype, is_added_to_root=True)
    denominator = _compute_square_root(v) + _round_scalar(epsilon, g.dtype)
    return [w - numerator * _round_scalar(alpha, g.dtype) / denominator, m, v]


def _round_scalar(x: Number, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(step.as_float64(x), dtype)


def compute_update(
    rule: step.RuleSpec, scalars: Sequence[Number], gradient: tf.Tensor, values: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Returns the results of the Update kernel, up to rounding.

    Args:
        rule: `step.ADAM`, or `step.SGD` without momentum.
        scalars: The result of `Scalars.to_list`.
        gradient: The dense gradient of the weight.
        values: The weight, and then its slots.
    """
    names = [*(scalar.name.lower() for scalar in step.Scalar), *rule.arguments]
    named_scalars = {
        name: step.as_float64(x) if tf.is_tensor(x) else x
        for name, x in zip(names, scalars, strict=True)
    }
    dtype = step.get_compute_dtype(gradient.dtype)
    g = tf.cast(gradient, dtype) * _round_scalar(named_scalars["unscale"], dtype)
    w, *slots = (tf.cast(x, dtype) for x in values)
    if rule is step.ADAM:
        results = _compute_adam(named_scalars, g, w, *slots)
    else:
        results = [w - g * _round_scalar(named_scalars["learning_rate"], dtype)]
    return [tf.cast(x, gradient.dtype) for x in results]
