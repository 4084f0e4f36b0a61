"""Training through `fit` with its defaults, which turn XLA on where there is a GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.gpu.models import (
    HAS_GPU,
    JIT_COMPILE_VALUES,
    ROW_COUNT,
    assert_cuda_kernels_run,
    create_data,
    create_model,
    fit_model,
)
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import OPTIMIZER_CONFIGS, create_optimizer


def fit_fused(model, optimizer=None, **arguments):
    with assert_cuda_kernels_run():
        return fit_model(model, optimizer, **arguments)


def create_dense_task():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((6,)), keras.layers.Dense(70, "tanh"), keras.layers.Dense(1)]
    inputs = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")
    return keras.Sequential(layers), (inputs, inputs[:, :1] - inputs[:, 1:2])


@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS)
def test_every_optimizer_matches_stock(config_name):
    model, data = create_dense_task()
    actual = fit_fused(model, create_optimizer(config_name), data=data)
    assert model.jit_compile == HAS_GPU
    expected = fit_model(create_dense_task()[0], create_optimizer(config_name, "stock"), data=data)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("jit_compile", JIT_COMPILE_VALUES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"global_clipnorm": 0.1},
        {"clipnorm": 0.1},
        {"gradient_accumulation_steps": 2},
        {"use_ema": True, "ema_momentum": 0.5},
        {"learning_rate": keras.optimizers.schedules.CosineDecay(0.01, 8)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_optimizer_options_match_stock(arguments, jit_compile):
    model, data = create_dense_task()
    options = {"data": data, "jit_compile": jit_compile}
    actual = fit_fused(model, create_optimizer("adamw", **arguments), **options)
    expected = fit_model(
        create_dense_task()[0], create_optimizer("adamw", "stock", **arguments), **options
    )
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16", "bfloat16"])
def test_half_precision_follows_float32(policy):
    model, reference = create_model(policy), create_model()
    initial = [np.float32(weight) for weight in model.get_weights()]
    reference.set_weights(initial)
    optimizer = keras_opt.SGD(0.05, momentum=0.9)
    actual = fit_fused(model, optimizer)
    assert optimizer.iterations.numpy() == 8
    expected = fit_model(reference, keras.optimizers.SGD(0.05, momentum=0.9))
    for index in 0, 3:  # The table and the head's kernel.
        error = np.linalg.norm(np.float32(actual[index]) - expected[index])
        assert error < 0.1 * np.linalg.norm(expected[index] - initial[index])


@pytest.mark.parametrize("bits", [24, 16])
@pytest.mark.parametrize("policy", ["float16", "bfloat16"])
def test_fewer_master_weight_bits_follow_a_float32_master(policy, bits, tmp_path):
    model, reference = create_model(policy), create_model(policy)
    initial = [np.float32(weight) for weight in model.get_weights()]
    actual = fit_fused(model, keras_opt.SGD(0.05, momentum=0.9, master_weight_bits=bits))
    expected = fit_model(reference, keras_opt.SGD(0.05, momentum=0.9))
    # In 16 bits, the rounding noise of eight small steps is a quarter of their length.
    tolerance = 0.5 if bits == 16 else 0.15
    for index in 0, 3:  # The table and the head's kernel.
        error = np.linalg.norm(np.float32(actual[index]) - np.float32(expected[index]))
        assert error < tolerance * np.linalg.norm(np.float32(expected[index]) - initial[index])
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert_bitwise_equal(fit_fused(resumed), fit_model(model))


def test_float16_overflow_skips_steps_until_the_scale_fits():
    model = create_model("mixed_float16")
    optimizer = keras_opt.LossScaleOptimizer(keras_opt.AdamW(), initial_scale=2.0**21)
    weights = fit_fused(model, optimizer, epochs=4)
    skipped_count = int(optimizer.skipped_steps.numpy())
    assert 0 < skipped_count < 16
    assert optimizer.iterations.numpy() == 16 - skipped_count
    assert optimizer.dynamic_scale.numpy() == 2.0 ** (21 - skipped_count)
    assert all(np.isfinite(weight).all() for weight in weights)


@pytest.mark.parametrize(
    ("config_name", "arguments"), [("adam", {"epsilon": 1e-4}), ("adagrad", {}), ("sgd", {})]
)
def test_sparse_gradients_match_stock(config_name, arguments):
    actual = fit_fused(create_model(), create_optimizer(config_name, **arguments))
    assert_close(
        actual, fit_model(create_model(), create_optimizer(config_name, "stock", **arguments)), 1e-4
    )


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_lazy_update_with_duplicate_indices_matches_the_cpu(state_dtype):
    def create_lazy_optimizer():
        return keras_opt.AdamW(0.01, epsilon=1e-4, lazy=True, state_dtype=state_dtype)

    data, model = create_data(unique_indices=False), create_model()
    initial_table = model.get_weights()[0]
    actual = fit_fused(model, create_lazy_optimizer(), data=data)
    with tf.device("CPU"):
        expected = fit_model(create_model(), create_lazy_optimizer(), data=data, jit_compile=False)
    assert_close(actual, expected, 1e-3 if state_dtype else 1e-4)
    changed_rows = np.flatnonzero((actual[0] != initial_table).any(axis=1))
    assert changed_rows.tolist() == np.unique(data[0]).tolist() != list(range(ROW_COUNT))


@pytest.mark.parametrize(
    ("policy", "state_dtype"), [("float32", "int8"), ("mixed_float16", None), ("bfloat16", None)]
)
def test_saved_model_resumes_exactly(policy, state_dtype, tmp_path):
    optimizer = keras_opt.AdamW(0.01, global_clipnorm=1.0, state_dtype=state_dtype)
    if policy == "mixed_float16":
        optimizer = keras_opt.LossScaleOptimizer(optimizer, initial_scale=128.0)
    model = create_model(policy)
    fit_fused(model, optimizer)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert_bitwise_equal(fit_fused(resumed), fit_model(model))
    assert resumed.optimizer.iterations.numpy() == 16


def test_table_on_the_cpu_trains_beside_layers_on_the_default_device():
    # XLA cannot compile a step whose variables are on two devices, whatever the optimizer.
    options = {"epsilon": 1e-4, "global_clipnorm": 0.5}
    model = create_model(table_device="CPU:0")
    actual = fit_fused(model, create_optimizer("adam", **options), jit_compile=False)
    table_state = [v for v in model.optimizer.variables if "table" in v.path]
    assert len(table_state) == 2
    assert all("CPU:0" in variable.value.device for variable in table_state)
    assert ("GPU" in model.weights[-1].value.device) == HAS_GPU
    assert_close(
        actual, fit_model(create_model(), create_optimizer("adam", "stock", **options)), 1e-4
    )
