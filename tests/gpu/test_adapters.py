"""Training through the adapters, with TensorFlow's default placement."""

import pytest
import tensorflow as tf

import keras_opt
from tests.gpu.models import assert_cuda_kernels_run
from tests.support.assertions import assert_close
from tests.support.sessions import create_loss, run_graph

v1 = tf.compat.v1


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-4), ("mixed_float16", 2e-2)])
def test_tf_keras_fit_matches_tf_keras_adam(policy, tolerance, jit_compile):
    tf_keras = pytest.importorskip("tf_keras")
    from tests.support.tf_keras_models import train_model

    with assert_cuda_kernels_run():
        optimizer = keras_opt.as_tf_keras_optimizer(keras_opt.Adam(0.01))
        actual = train_model(optimizer, policy, jit_compile=jit_compile).get_weights()
    expected = train_model(tf_keras.optimizers.legacy.Adam(0.01), policy).get_weights()
    assert_close(actual, expected, tolerance)


def test_session_matches_v1_adam():
    def run_training(create_optimizer):
        with tf.Graph().as_default():
            global_step = v1.train.get_or_create_global_step()
            train_op = create_optimizer().minimize(create_loss(), global_step)
            return run_graph(train_op, 4, [*v1.trainable_variables(), global_step])

    with assert_cuda_kernels_run():
        actual = run_training(lambda: keras_opt.as_v1_optimizer(keras_opt.Adam(0.1, epsilon=1e-8)))
    assert_close(actual, run_training(lambda: v1.train.AdamOptimizer(0.1)), 1e-4)
