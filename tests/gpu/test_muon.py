"""Muon through `fit`. On a GPU it iterates in float16, unless TensorFloat-32 is disabled."""

import keras
import numpy as np
import pytest

import keras_opt
from tests.gpu.models import JIT_COMPILE_VALUES, assert_cuda_kernels_run, create_model, fit_model
from tests.support.assertions import assert_close
from tests.support.precision import use_tensor_float_32


def create_task():
    """Has square matrices that share a batch, a wide one, a tall one and two of other shapes."""
    keras.utils.set_random_seed(0)
    hidden_layers = [keras.layers.Dense(width, "tanh") for width in (24, 24, 24, 96, 24)]
    model = keras.Sequential([keras.Input((7,)), *hidden_layers, keras.layers.Dense(3)])
    inputs = np.random.default_rng(0).normal(size=(32, 7)).astype("float32")
    return model, (inputs, inputs[:, :3] * inputs[:, 3:6])


def fit_task(optimizer, **arguments):
    model, data = create_task()
    return fit_model(model, optimizer, data=data, **arguments)


@pytest.mark.parametrize(
    ("jit_compile", "arguments"),
    [
        ("auto", {}),
        (False, {"global_clipnorm": 0.1}),
        (True, {"gradient_accumulation_steps": 2, "use_ema": True}),
    ],
)
def test_float32_products_match_stock(jit_compile, arguments):
    optimizer = keras_opt.Muon(0.01, matrix_selection="keras", **arguments)
    with assert_cuda_kernels_run():
        actual = fit_task(optimizer, jit_compile=jit_compile)
    assert_close(
        actual, fit_task(keras.optimizers.Muon(0.01, **arguments), jit_compile=False), 5e-4
    )


@pytest.mark.parametrize("jit_compile", JIT_COMPILE_VALUES)
def test_default_precision_follows_float32(jit_compile):
    initial, expected = create_task()[0].get_weights(), fit_task(keras_opt.Muon(0.01))
    with use_tensor_float_32(True), assert_cuda_kernels_run():
        actual = fit_task(keras_opt.Muon(0.01), jit_compile=jit_compile)
    for start, a, b in zip(initial[::2], actual[::2], expected[::2], strict=True):
        assert np.linalg.norm(a - b) < 0.1 * np.linalg.norm(b - start)


def test_mixed_float16_with_table_recovers_from_overflow():
    model = create_model("mixed_float16")
    optimizer = keras_opt.LossScaleOptimizer(keras_opt.Muon(0.01), initial_scale=2.0**21)
    initial_kernel = model.get_weights()[1]
    with use_tensor_float_32(True), assert_cuda_kernels_run():
        weights = fit_model(model, optimizer, epochs=4)
    assert 0 < optimizer.skipped_steps.numpy() < 16
    assert all(np.isfinite(weight).all() for weight in weights)
    assert 0.001 < np.std(weights[1] - initial_kernel) < 0.04
