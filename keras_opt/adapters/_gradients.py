"""What both adapters share: their frameworks pass unscaled gradients, and Keras 3 scaled ones."""

from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from keras_opt._compat.optimizer_attributes import get_call_counter
from keras_opt._compat.variables import Variable, get_variable_path, is_mirrored
from keras_opt._compat.wrappers import unwrap_loss_scale
from keras_opt._step.gradient_form import GradientForm, declare_gradient_form
from keras_opt._step.inputs import RawGradient
from keras_opt.loss_scale import LossScaleOptimizer
from keras_opt.optimizers.base import FusedOptimizer
from tf_ops.step import get_compute_dtype

type GradientPairs = Iterable[tuple[RawGradient | None, Variable]]


def validate_optimizer(optimizer: object) -> None:
    if not isinstance(unwrap_loss_scale(optimizer), FusedOptimizer):
        raise TypeError(
            "`optimizer` must be a keras_opt optimizer such as `keras_opt.Adam()`, or a "
            f"`keras_opt.LossScaleOptimizer` around one. Received: {optimizer=}"
        )


def build_optimizer(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """Builds `optimizer` unless it is built, after checking that it shares their strategy."""
    if optimizer.built:
        return
    if not is_mirrored(get_call_counter(unwrap_loss_scale(optimizer))):
        for variable in filter(is_mirrored, variables):
            raise ValueError(
                f"'{get_variable_path(variable)}' is mirrored, but the optimizer was constructed "
                "outside the strategy's scope. Construct it in `with strategy.scope():`."
            )
    optimizer.build(variables)


def read_loss_scale(optimizer: keras.Optimizer) -> tf.Tensor | None:
    """Returns the current dynamic or static loss scale, if there is one."""
    if isinstance(optimizer, LossScaleOptimizer) or optimizer.loss_scale_factor is not None:
        return optimizer.scale_loss(tf.ones([]))
    return None


def scale_loss(optimizer: keras.Optimizer, loss: tf.Tensor) -> tf.Tensor:
    """Returns `loss` multiplied by the loss scale, in the dtype of `loss`."""
    scale = read_loss_scale(optimizer)
    return loss if scale is None else loss * tf.cast(scale, loss.dtype)


def unscale_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[RawGradient | None]
) -> list[RawGradient | None]:
    """Returns `gradients` divided by the loss scale."""
    scale = read_loss_scale(optimizer)
    return list(gradients) if scale is None else _multiply_gradients(gradients, 1 / scale)


def _multiply_gradients(
    gradients: Sequence[RawGradient | None], factor: tf.Tensor
) -> list[RawGradient | None]:
    """Multiplies in float32 or wider, because half precision could overflow or underflow."""

    def multiply(gradient: RawGradient) -> RawGradient:
        if isinstance(gradient, tf.IndexedSlices):
            values = multiply(gradient.values)
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        tensor = tf.convert_to_tensor(gradient)
        dtype = get_compute_dtype(tensor.dtype)
        return tf.cast(tensor, dtype) * tf.cast(factor, dtype)

    return [None if gradient is None else multiply(gradient) for gradient in gradients]


def apply_unscaled_gradients(
    optimizer: keras.Optimizer,
    gradients: Sequence[RawGradient | None],
    variables: Sequence[Variable],
    *,
    is_reduced: bool,
) -> None:
    """Runs one step. A dynamic loss scale follows the finiteness of `gradients` as usual."""
    if not isinstance(optimizer, LossScaleOptimizer) and optimizer.loss_scale_factor is not None:
        gradients = _multiply_gradients(gradients, read_loss_scale(optimizer))
    with declare_gradient_form(GradientForm(is_reduced=is_reduced, is_unscaled=True)):
        optimizer.apply(gradients, variables)
