"""`Adafactor` through `fit` with its defaults, against stock Keras and the CPU kernels."""

import keras
import pytest
import tensorflow as tf

import keras_opt
from tests.gpu.models import JIT_COMPILE_VALUES, assert_cuda_kernels_run, create_model, fit_model
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import apply_gradients, create_gradients, create_variables

SHAPES = [(7,), (3, 3, 40, 1), (5000, 1), (33, 2), (300, 4, 17), (2, 131, 600), (2, 9000)]


@pytest.mark.parametrize("jit_compile", JIT_COMPILE_VALUES)
@pytest.mark.parametrize(
    "arguments",
    [{}, {"weight_decay": 0.1, "global_clipnorm": 0.5, "gradient_accumulation_steps": 2}],
    ids=["default", "options"],
)
def test_fit_matches_stock(arguments, jit_compile):
    with assert_cuda_kernels_run():
        optimizer = keras_opt.Adafactor(0.01, epsilon_1=1e-12, **arguments)
        actual = fit_model(create_model(), optimizer, jit_compile=jit_compile)
    with tf.device("CPU"):
        optimizer = keras.optimizers.Adafactor(0.01, epsilon_1=1e-12, **arguments)
        expected = fit_model(create_model(), optimizer, jit_compile=False)
    assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_step_is_deterministic_and_matches_cpu(mode):
    def train():
        weights = create_variables(SHAPES)
        batches = create_gradients(weights, 3)
        return apply_gradients(keras_opt.Adafactor(0.1), weights, batches, mode)

    with assert_cuda_kernels_run():
        actual = train()
    assert_bitwise_equal(train(), actual)
    with tf.device("CPU"):
        assert_close(actual, train(), 1e-5)
