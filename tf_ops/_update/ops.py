"""Adam and gradient descent, in place on variables or as functions of tensors."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_ops import _compat, step
from tf_ops._update import formulas
from tf_ops._update.arguments import (
    OneOrList,
    OptionalGradient,
    TensorRow,
    convert_scalar,
    create_entries,
    create_tensor_rows,
    require_distinct_variables,
    split_dense_arguments,
)
from tf_ops._update.plan_cache import get_dense_plan
from tf_ops.step import Number, TensorLike

# These ops have no per-weight options: there is no decay, and the learning rate is not scaled.
_DEFAULT_OPTIONS = np.zeros([1, len(step.Option)])
_DEFAULT_OPTIONS[:, step.Option.LEARNING_RATE_SCALE] = 1.0


def _list_adam_scalars(
    weights: Sequence[tf.Tensor | tf.Variable],
    beta1_power: TensorLike,
    beta2_power: TensorLike,
    lr: TensorLike,
    beta1: TensorLike,
    beta2: TensorLike,
    epsilon: TensorLike,
    use_nesterov: bool,
    grad_scale: TensorLike,
) -> list[Number]:
    use_float64 = any(weight.dtype == tf.float64 for weight in weights)
    scalars = step.Scalars(
        unscale=convert_scalar("grad_scale", grad_scale, use_float64),
        learning_rate=convert_scalar("lr", lr, use_float64),
    )
    arguments = {
        "beta_1": convert_scalar("beta1", beta1, use_float64, is_decay_rate=True),
        "beta_2": convert_scalar("beta2", beta2, use_float64, is_decay_rate=True),
        "epsilon": convert_scalar("epsilon", epsilon, use_float64),
        "beta_1_power": convert_scalar("beta1_power", beta1_power, use_float64, is_decay_rate=True),
        "beta_2_power": convert_scalar("beta2_power", beta2_power, use_float64, is_decay_rate=True),
        "nesterov": bool(use_nesterov),
        "paper_epsilon": False,
    }
    return scalars.to_list(step.ADAM, arguments)


def _list_gradient_descent_scalars(
    weights: Sequence[tf.Tensor | tf.Variable], alpha: TensorLike, grad_scale: TensorLike
) -> list[Number]:
    use_float64 = any(weight.dtype == tf.float64 for weight in weights)
    scalars = step.Scalars(
        unscale=convert_scalar("grad_scale", grad_scale, use_float64),
        learning_rate=convert_scalar("alpha", alpha, use_float64),
    )
    return scalars.to_list(step.SGD, {"momentum": 0.0, "nesterov": False})


def _update_in_place(
    rule: step.RuleSpec,
    arguments: dict[str, object],
    list_scalars: Callable[[Sequence[tf.Variable]], list[Number]],
    *,
    lazy: bool,
) -> tf.Tensor | None:
    """Updates the variables in `arguments`, with the scalars of `list_scalars(weights)`."""
    is_eager = tf.executing_eagerly()
    if is_eager and (dense_arguments := split_dense_arguments(arguments)):
        variables, gradients = dense_arguments
        plan = get_dense_plan(
            rule, variables, _DEFAULT_OPTIONS, lambda: create_entries(rule, arguments, lazy=lazy)
        )
        weights = variables[:: len(arguments) - 1]
        if not all(map(step.has_signature, gradients, plan.signatures, strict=True)):
            gradients = [*map(step.validate_gradient, gradients, weights, plan.names, strict=True)]
        vector = step.pack_vector(list_scalars(weights))
        plan.update.apply(gradients, vector, plan.options, plan.clip_factors)
        return None
    entries = create_entries(rule, arguments, lazy=lazy)
    scalars = list_scalars([entry.weight for entry in entries])
    # A single op detects a repeated variable itself. Several ops cannot, and XLA would drop one of
    # the variable's updates.
    if not is_eager:
        require_distinct_variables(rule, entries)
    result = step.apply_updates(entries, rule, step.pack_vector(scalars), _DEFAULT_OPTIONS)
    if is_eager:
        return None
    # The result is a tensor because a `tf.function` cannot return an operation.
    with tf.control_dependencies(result.outputs):
        return tf.identity(True)


def _compute_updates(
    rule: step.RuleSpec, rows: list[TensorRow], scalars: list[Number]
) -> list[list[tf.Tensor]]:
    """Returns the new weight and slots for each of `rows`."""
    # The formulas would broadcast a tensor whose unknown size turns out to be 1.
    if _compat.is_tracing_xla() and all(
        x is None or x.shape.is_fully_defined() for row in rows for x in row
    ):
        update = functools.partial(formulas.compute_update, rule, scalars)
    else:
        vector = step.pack_vector(scalars)
        update = functools.partial(step.update_tensors, rule, vector, _DEFAULT_OPTIONS)
    return [values if gradient is None else update(gradient, values) for *values, gradient in rows]


@tf.autograph.experimental.do_not_convert
def apply_adam(
    var: OneOrList[tf.Variable],
    m: OneOrList[tf.Variable],
    v: OneOrList[tf.Variable],
    beta1_power: TensorLike,
    beta2_power: TensorLike,
    lr: TensorLike,
    beta1: TensorLike,
    beta2: TensorLike,
    epsilon: TensorLike,
    grad: OneOrList[OptionalGradient],
    use_nesterov: bool = False,
    *,
    grad_scale: TensorLike = 1.0,
) -> tf.Tensor | None:
    """Applies one Adam step in place, with the arguments of `tf.raw_ops.ResourceApplyAdam`.

    ```
    g = grad * grad_scale
    m += (g - m) * (1 - beta1)
    v += (g * g - v) * (1 - beta2)
    var -= lr * sqrt(1 - beta2_power) / (1 - beta1_power) * m / (sqrt(v) + epsilon)
    ```

    With `use_nesterov`, the last line has `beta1 * m + (1 - beta1) * g` in place of `m`.

    `var`, `m`, `v` and `grad` are single values, or lists of equal length. A gradient may be
    `tf.IndexedSlices`, which gives the same result as its dense form, or `None`, which leaves its
    variable unchanged. The moments of a half-precision variable may be float32.

    Returns:
        In a graph, a tensor to fetch or depend on, which is ready after the step. Otherwise `None`.
    """
    return _update_in_place(
        step.ADAM,
        {"var": var, "m": m, "v": v, "grad": grad},
        lambda weights: _list_adam_scalars(
            weights, beta1_power, beta2_power, lr, beta1, beta2, epsilon, use_nesterov, grad_scale
        ),
        lazy=False,
    )


@tf.autograph.experimental.do_not_convert
def apply_gradient_descent(
    var: OneOrList[tf.Variable],
    alpha: TensorLike,
    delta: OneOrList[OptionalGradient],
    *,
    grad_scale: TensorLike = 1.0,
) -> tf.Tensor | None:
    """Applies `var -= alpha * grad_scale * delta` in place, to one variable or to a list.

    `tf.IndexedSlices` update only their own rows. Lists, `None` gradients and the return value are
    as for `apply_adam`.
    """
    return _update_in_place(
        step.SGD,
        {"var": var, "delta": delta},
        lambda weights: _list_gradient_descent_scalars(weights, alpha, grad_scale),
        lazy=True,
    )


@tf.autograph.experimental.do_not_convert
def adam_update(
    var: OneOrList[TensorLike],
    m: OneOrList[TensorLike],
    v: OneOrList[TensorLike],
    beta1_power: TensorLike,
    beta2_power: TensorLike,
    lr: TensorLike,
    beta1: TensorLike,
    beta2: TensorLike,
    epsilon: TensorLike,
    grad: OneOrList[OptionalGradient],
    use_nesterov: bool = False,
    *,
    grad_scale: TensorLike = 1.0,
) -> tuple[OneOrList[tf.Tensor], OneOrList[tf.Tensor], OneOrList[tf.Tensor]]:
    """Returns the `(var, m, v)` that `apply_adam` would write, differentiable in every argument."""
    is_list, rows = create_tensor_rows({"var": var, "m": m, "v": v, "grad": grad})
    weights = [row[0] for row in rows]
    scalars = _list_adam_scalars(
        weights, beta1_power, beta2_power, lr, beta1, beta2, epsilon, use_nesterov, grad_scale
    )
    results = _compute_updates(step.ADAM, rows, scalars)
    new_var, new_m, new_v = (
        ([result[i] for result in results] for i in range(3)) if is_list else results[0]
    )
    return new_var, new_m, new_v


@tf.autograph.experimental.do_not_convert
def gradient_descent_update(
    var: OneOrList[TensorLike],
    alpha: TensorLike,
    delta: OneOrList[OptionalGradient],
    *,
    grad_scale: TensorLike = 1.0,
) -> OneOrList[tf.Tensor]:
    """Returns `var - alpha * grad_scale * delta`, differentiable in every argument."""
    is_list, rows = create_tensor_rows({"var": var, "delta": delta})
    scalars = _list_gradient_descent_scalars([row[0] for row in rows], alpha, grad_scale)
    results = [result for (result,) in _compute_updates(step.SGD, rows, scalars)]
    return results if is_list else results[0]
