"""Unusual variables and gradients that stock Keras accepts."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_close
from tests.support.training import (
    MODES,
    allow_fallback,
    apply_gradients,
    compile_for_mode,
    create_optimizer,
    record_kernels,
)
from tf_ops import step


@pytest.mark.parametrize(
    ("config_name", "arguments", "dtype", "mode"),
    [
        *(
            (name, {}, "complex64", "eager")
            for name in ("sgd", "nesterov", "adam", "rmsprop_momentum", "adagrad", "nadam", "lion")
        ),
        ("adamw", {"loss_scale_factor": 2.0}, "complex128", "graph"),
        ("momentum", {"use_ema": True, "ema_overwrite_frequency": 3}, "complex64", "graph"),
        ("sgd", {"gradient_accumulation_steps": 2}, "complex64", "xla"),
    ],
)
def test_complex_variable_matches_stock(config_name, arguments, dtype, mode):
    if keras.ops.sqrt(tf.ones([], dtype)).dtype != dtype:
        pytest.skip(f"This Keras's `sqrt` narrows {dtype}, so its own `update_step` fails.")

    def run_training(backend, mode):
        weights = [tf.Variable(np.array([3 + 2j, -1j], dtype)), tf.Variable(1.0)]
        batches = [[tf.constant([6 + 4j, 1 - i * 1j], dtype), tf.constant(2.0)] for i in range(4)]
        optimizer = create_optimizer(config_name, backend, **arguments)
        return np.hstack(apply_gradients(optimizer, weights, batches, mode))

    with pytest.warns(UserWarning, match=f"plain TensorFlow.*is {dtype}"):
        result = run_training("fused", mode)
    np.testing.assert_allclose(result, run_training("stock", "eager"), rtol=1e-5)


@allow_fallback
def test_complex_gradient_is_clipped_and_skipped_by_magnitude():
    weight = tf.Variable(np.complex64(0))
    optimizer = keras_opt.SGD(1.0, global_clipnorm=1.0, skip_nonfinite=True)
    for gradient in 3 + 4j, complex(1, np.inf):
        optimizer.apply([tf.constant(gradient, tf.complex64)], [weight])
    assert weight.numpy() == pytest.approx(-0.6 - 0.8j)
    assert optimizer.skipped_steps.numpy() == 1


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("shape", [None, [None, 2]])
def test_variable_of_unknown_shape_follows_its_current_shape(shape, mode):
    weight = tf.Variable(tf.ones([1, 2]), shape=tf.TensorShape(shape), name="table")
    optimizer = keras_opt.SGD(1.0, clipnorm=5.0, weight_decay=0.5)
    with pytest.warns(UserWarning, match="plain TensorFlow.*shape"):
        results = apply_gradients(optimizer, [weight], [[tf.constant([[6.0, 8.0]])]], mode)
    weight.assign(tf.ones([3, 2]))
    sparse = tf.IndexedSlices(tf.ones([2, 2]), tf.constant([2, 2]))
    results += apply_gradients(optimizer, [weight], [[sparse]], mode)
    with pytest.raises(tf.errors.InvalidArgumentError, match="table"):
        apply_gradients(optimizer, [weight], [[tf.ones([1, 2])]], mode)
    second_result = [[0.5, 0.5], [0.5, 0.5], [-1.5, -1.5]]
    assert_close([*results, weight], [[[-2.5, -3.5]], second_result, second_result])


def test_slot_for_variable_of_unknown_shape_raises():
    weight = tf.Variable([1.0], shape=tf.TensorShape(None), name="table")
    with pytest.raises(ValueError, match=r"table.*shape"):
        keras_opt.Adam().build([weight])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("indices", "index_dtype", "value_dtype"),
    [
        ([[0, 2], [2, 1]], "int32", "float32"),
        (2, "int64", "float32"),
        ([2, 0], "int16", "int32"),
    ],
    ids=["matrix", "scalar", "integers"],
)
def test_sparse_gradient_matches_dense_gradient(indices, index_dtype, value_dtype, mode):
    indices = np.array(indices, index_dtype)
    values = np.arange(1, 2 * indices.size + 1, dtype=value_dtype).reshape(*indices.shape, 2)
    expected = np.zeros((4, 2))
    np.subtract.at(expected, indices, values)
    weight, optimizer = tf.Variable(tf.zeros([4, 2])), keras_opt.SGD(1.0)
    run_step = compile_for_mode(mode, lambda *x: optimizer.apply([tf.IndexedSlices(*x)], [weight]))
    with record_kernels() as kernel_names:
        run_step(tf.constant(values), tf.constant(indices))
    assert_close([weight], [expected])
    assert "Apply" in kernel_names


def test_sparse_indices_of_unknown_rank_are_flattened():
    weight, optimizer = tf.Variable(tf.zeros([2, 1])), keras_opt.SGD(1.0)

    @tf.function(input_signature=[tf.TensorSpec(None), tf.TensorSpec(None, tf.int32)])
    def run_step(values, indices):
        optimizer.apply([tf.IndexedSlices(values, indices)], [weight])

    run_step([[[1.0], [2.0]]], [[1, 1]])
    run_step([[4.0]], [0])
    assert weight.numpy().tolist() == [[-4], [-3]]


def test_reference_variable_error_names_use_resource():
    with tf.Graph().as_default():
        weight = tf.compat.v1.Variable([1.0], use_resource=False, name="old")
        with pytest.raises(TypeError, match=r"'old:0'.*use_resource=True"):
            keras_opt.SGD().apply([tf.ones([1])], [weight])
        with pytest.raises(TypeError, match=r"'old:0'.*use_resource=True"):
            step.validate_gradient(tf.ones([1]), weight, weight.name)
