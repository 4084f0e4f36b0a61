"""Derivatives of the clipping functions."""

import numpy as np
import pytest
import tensorflow as tf

import tf_ops
from tests.support.clip_reference import (
    DTYPES,
    assert_close,
    call_with_gradients,
    random_normal,
    to_float64,
)

SHAPE = (2, 3, 2)


def flatten_and_concat(*tensors):
    return tf.concat([tf.reshape(t, [-1]) for t in tf.nest.flatten(tensors)], 0)


def create_clip_by_norm(axes, **options):
    return lambda x, clip_norm: flatten_and_concat(
        tf_ops.clip_by_norm(x, clip_norm, axes, **options)
    )


def clip_by_global_norm(x, clip_norm):
    return flatten_and_concat(tf_ops.clip_by_global_norm([x[0], x[1, 0]], clip_norm))


def clip_with_use_norm(x, clip_norm):
    return flatten_and_concat(
        tf_ops.clip_by_global_norm([x[0], x[1, 0]], clip_norm, 2 + x[1, 1, 0] ** 2)
    )


def vectorize_over_examples(function):
    return lambda x, clip_norm: flatten_and_concat(
        tf.vectorized_map(lambda row: function(row, clip_norm), x)
    )


def clip_by_value(x, bound):
    return flatten_and_concat(tf_ops.clip_by_value(x, -bound[:1], bound))


# Each case holds a function of `x` and `clip_norm`, and the shape of `clip_norm`.
CASES = {
    "all_axes": (create_clip_by_norm(None), ()),
    "last_axis": (create_clip_by_norm([-1]), ()),
    "outer_axes": (create_clip_by_norm([0, 2]), (3, 1)),
    "clip_norm_varies_along_reduced_axis": (create_clip_by_norm([1]), (3, 2)),
    "average": (create_clip_by_norm([0], average=True), ()),
    "global": (clip_by_global_norm, ()),
    "use_norm": (clip_with_use_norm, ()),
    "global_norm": (
        lambda x, clip_norm: flatten_and_concat(tf_ops.global_norm([x, clip_norm])),
        (),
    ),
    "batched": (vectorize_over_examples(lambda x, c: tf_ops.clip_by_global_norm([x, x[0]], c)), ()),
    "batched_norm": (vectorize_over_examples(lambda x, c: tf_ops.global_norm([x, c])), ()),
    "value": (clip_by_value, (3, 1)),
}


def differentiate(function):
    """Returns the gradient function of a nonlinear loss, so the upstream gradient varies too."""

    def compute_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
            loss = tf.reduce_sum(tf.sin(output + tf.range(tf.size(output), dtype=tf.float64)))
        return flatten_and_concat(tape.gradient(loss, inputs))

    return compute_gradients


def assert_matches_finite_differences(function, inputs):
    analytic, numeric = tf.test.compute_gradient(function, inputs, delta=1e-6)
    assert np.abs(analytic[0]).max() > 1e-3
    for a, b in zip(analytic, numeric, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_derivatives_match_finite_differences(case, order):
    function, clip_norm_shape = CASES[case]
    function = tf.function(function if order == 1 else differentiate(function))
    # These magnitudes clip all of the elements, some of them, and none.
    for magnitude in 0.1, 0.9, 50:
        clip_norm = magnitude * tf.exp(random_normal(clip_norm_shape, seed=1) / 4)
        assert_matches_finite_differences(function, [random_normal(SHAPE), clip_norm])


def test_third_derivative_matches_finite_differences():
    function = tf.function(differentiate(differentiate(clip_by_global_norm)))
    assert_matches_finite_differences(
        function, [random_normal(SHAPE), tf.constant(0.5, tf.float64)]
    )


def test_clip_by_norm_gradient_matches_closed_form():
    x, grad = tf.constant([3.0, 4.0]), tf.constant([1.0, 0.0])
    _, gradient = call_with_gradients(lambda t: tf_ops.clip_by_norm(t, 1), [x], grad)
    assert_close(gradient, [0.128, -0.096])


@pytest.mark.parametrize("clip_norm", [0.0, 1.0, float("inf")])
@pytest.mark.parametrize("case", ["all_axes", "last_axis", "global"])
def test_derivatives_at_zero_are_finite(case, clip_norm):
    inputs = [tf.zeros(SHAPE, tf.float64), tf.constant(clip_norm, tf.float64)]
    first_derivative = differentiate(CASES[case][0])
    assert np.isfinite(first_derivative(*inputs)).all()
    assert np.isfinite(differentiate(first_derivative)(*inputs)).all()


def test_derivatives_of_zero_norm_are_zero():
    first_derivative = differentiate(lambda x: flatten_and_concat(tf_ops.global_norm([x])))
    x = tf.zeros([3], tf.float64)
    assert not np.any(first_derivative(x)) and not np.any(differentiate(first_derivative)(x))


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_gradient_penalty_matches_tensorflow_in_every_dtype(dtype):
    def compute_penalty_gradient(module, global_norm, x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = module.clip_by_value(module.clip_by_norm(x, 2.0, [0]), -1.5, 1.5)
                (y,), _ = module.clip_by_global_norm([y], 2.0)
                loss = y[0, 0] + global_norm([x[1]])
            penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return outer.gradient(penalty, x)

    x = tf.constant([[2, -1], [3, 0.5]], dtype)
    expected = compute_penalty_gradient(tf, tf.linalg.global_norm, tf.constant(to_float64(x)))
    assert_close(compute_penalty_gradient(tf_ops, tf_ops.global_norm, x), expected, 20)


def test_gradient_at_bound_flows_to_tensor():
    inputs = [tf.constant([-2, -1, float("nan"), 1, 2]), tf.constant(-1.0), tf.constant(1.0)]
    _, x, low, high = call_with_gradients(
        tf_ops.clip_by_value, inputs, tf.constant([1.0, 2, 3, 4, 5])
    )
    assert (x.numpy().tolist(), low, high) == ([0, 2, 3, 4, 0], 1, 5)


def test_gradient_is_unclipped_when_norm_equals_clip_norm():
    inputs, grad = [tf.constant([3.0, 4.0]), tf.constant(5.0)], tf.constant([1.0, 2.0])
    _, x, clip_norm = call_with_gradients(tf_ops.clip_by_norm, inputs, grad)
    assert (x.numpy().tolist(), clip_norm) == ([1, 2], 0)


def test_sparse_upstream_gradient_matches_tensorflow():
    def create_clip_and_gather(module):
        return lambda t: tf.gather(module.clip_by_norm(t, 1.0), [0, 2, 0])

    x, grad = random_normal([4, 2]), random_normal([3, 2], seed=1)
    actual, expected = (
        call_with_gradients(create_clip_and_gather(module), [x], grad)[1] for module in (tf_ops, tf)
    )
    assert_close(actual, expected)


def test_forward_mode_matches_tensorflow():
    x, tangent = random_normal([3, 4]), random_normal([3, 4], seed=1)
    with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
        actual, expected = tf_ops.clip_by_norm(x, 1.5, [1]), tf.clip_by_norm(x, 1.5, [1])
    assert_close(accumulator.jvp(actual), accumulator.jvp(expected))
