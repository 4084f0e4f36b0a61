"""Half-precision weights in 24 or 16 bits, in place of a float32 master."""

import json

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from keras_opt._state.master_weights import apply_correction, compute_correction
from tests import cuda_emulator
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import (
    MODES,
    OPTIMIZER_CONFIGS,
    apply_gradients,
    create_gradients,
    create_model,
    create_optimizer,
    create_variables,
    fit_model,
    read_values,
    record_kernels,
    snapshot_state,
)

HALF_DTYPES = "bfloat16", "float16"
SHAPES = [(40, 33), (700,), ()]
parametrize_bits = pytest.mark.parametrize("bits", [24, 16])


def get_relative_spacing(dtype, bits):
    return 2.0 ** (16 - bits) * float(ml_dtypes.finfo(tf.as_dtype(dtype).as_numpy_dtype).eps)


def read_masters(optimizer, weights):
    return read_values(map(optimizer.master_weight, weights))


def assert_within_rounding_noise(actual, expected, dtype, bits, step_count):
    """Each step adds an independent error whose deviation is at most half a spacing."""
    actual, expected = (np.concatenate([np.ravel(x) for x in xs]) for xs in (actual, expected))
    deviation = get_relative_spacing(dtype, bits) / 2 * step_count**0.5
    assert np.linalg.norm(actual - expected) <= deviation * np.linalg.norm(expected)


def train_weights(config_name, dtype, bits, mode="eager", step_count=4, **arguments):
    weights = create_variables(SHAPES, dtype)
    optimizer = create_optimizer(config_name, master_weight_bits=bits, **arguments)
    apply_gradients(optimizer, weights, create_gradients(weights, step_count), mode)
    return optimizer, weights


@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_every_rule_follows_its_float32_master(config_name, dtype):
    expected = read_masters(*train_weights(config_name, dtype, 32))
    for bits in 24, 16:
        with record_kernels() as kernel_names:
            actual = read_masters(*train_weights(config_name, dtype, bits))
        assert "Apply" in kernel_names
        assert_within_rounding_noise(actual, expected, dtype, bits, 4)


@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS)
def test_every_rule_keeps_steps_that_rounding_to_nearest_would_lose(config_name):
    movements = []
    for dtype in "float32", "bfloat16":
        weight = keras.Variable(np.full((128, 128), 1.5), dtype=dtype, name="kernel")
        optimizer = create_optimizer(config_name, learning_rate=3e-4, master_weight_bits=16)
        (value,) = apply_gradients(optimizer, [weight], [[tf.ones((128, 128))]] * 3)
        movements.append(1.5 - np.float64(value).mean())
    assert movements[1] == pytest.approx(movements[0], rel=0.05, abs=5e-6)


@parametrize_bits
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("name", "options"),
    [("Adafactor", {}), ("Muon", {"orthogonalize": True}), ("Adam", {"rowwise": True})],
)
def test_rules_with_reductions_follow_their_float32_master_also_in_cuda(name, options, dtype, bits):
    def train_matrix(master_weight_bits):
        weights = create_variables(SHAPES, dtype)
        optimizer = getattr(keras_opt, name)(0.05, master_weight_bits=master_weight_bits)
        optimizer.set_weight_options(weights[:1], **options)
        apply_gradients(optimizer, weights, create_gradients(weights, 4))
        return read_masters(optimizer, weights)

    with tf.device("CPU"):
        expected = train_matrix(32)
        assert_within_rounding_noise(train_matrix(bits), expected, dtype, bits, 4)
        if dtype == "bfloat16" and bits == 24:
            with cuda_emulator.run_on_emulator():
                # Muon's iteration has a lower precision in CUDA.
                expected = train_matrix(32) if name == "Muon" else expected
                assert_within_rounding_noise(train_matrix(bits), expected, dtype, bits, 4)


@pytest.mark.parametrize(("bits", "expected_bytes"), [(32, 10), (24, 7), (16, 6)])
def test_bytes_for_each_parameter_with_int8_state(bits, expected_bytes):
    weight = keras.Variable("ones", (512, 512), "bfloat16")
    optimizer = keras_opt.AdamW(state_dtype="int8", master_weight_bits=bits)
    optimizer.build([weight])
    byte_count = sum(x.nbytes for x in read_values([weight, weight, *optimizer.variables]))
    assert byte_count / 512**2 == pytest.approx(expected_bytes, abs=0.01)


@parametrize_bits
def test_every_mode_gives_the_same_bits(bits):
    arguments = {"use_ema": True, "gradient_accumulation_steps": 2, "state_dtype": "bfloat16"}
    eager, *others = (
        snapshot_state(*train_weights("adamw", "bfloat16", bits, mode, **arguments))
        for mode in MODES
    )
    for state in others:
        assert_bitwise_equal(state, eager)


@parametrize_bits
def test_full_precision_weights_are_unaffected(bits):
    assert_bitwise_equal(
        snapshot_state(*train_weights("adam", "float32", bits)),
        snapshot_state(*train_weights("adam", "float32", 32)),
    )


@parametrize_bits
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradient_matches_dense_and_keeps_other_rows(bits, lazy):
    gradient = tf.IndexedSlices(tf.fill([3, 20], 0.3), tf.constant([7, 2, 7]), tf.constant([9, 20]))
    results = []
    for g in gradient, tf.convert_to_tensor(gradient):
        (table,) = create_variables([(9, 20)], "bfloat16")
        initial = table.numpy()
        optimizer = keras_opt.Adagrad(0.1, lazy=lazy and g is gradient, master_weight_bits=bits)
        (value,) = apply_gradients(optimizer, [table], [[g]] * 3)
        assert np.flatnonzero((value != initial).any(axis=1)).tolist() == [2, 7]
        results.append(snapshot_state(optimizer, [table]))
    assert_bitwise_equal(*results)


@parametrize_bits
def test_moving_average_keeps_small_changes(bits):
    weight = keras.Variable(np.ones(4096), dtype="bfloat16")
    optimizer = keras_opt.SGD(1.0, use_ema=True, ema_momentum=0.999, master_weight_bits=bits)
    gradients = [np.zeros(4096), np.full(4096, -0.5), *[np.zeros(4096)] * 19]
    apply_gradients(optimizer, [weight], [[tf.constant(g, tf.float32)] for g in gradients])
    optimizer.finalize_variable_values([weight])
    expected = 0.5 * (1 - 0.999**20)
    assert optimizer.master_weight(weight).numpy().mean() - 1 == pytest.approx(expected, rel=0.02)


@parametrize_bits
def test_validation_on_the_averages_leaves_training_unchanged(bits):
    states = []
    for is_swapped in False, True:
        model = create_model("bfloat16")
        model.compile(keras_opt.Adam(0.01, use_ema=True, master_weight_bits=bits), "mse")
        fit_model(model, 2, validate=True, callbacks=[keras_opt.SwapEMAWeights()] * is_swapped)
        states.append(snapshot_state(model.optimizer, model.weights))
    assert_bitwise_equal(*states)


@parametrize_bits
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_outside_write_overrides_the_correction(dtype, bits):
    optimizer, weights = train_weights("sgd", dtype, bits)
    values = np.resize([0.0, 1.0, -2.0, 0.3, 2.0**-14], SHAPES[0]).astype(weights[0].numpy().dtype)
    weights[0].assign(values)
    assert_bitwise_equal([read_masters(optimizer, weights)[0].astype(values.dtype)], [values])
    optimizer.apply([tf.zeros(SHAPES[0])], weights[:1])
    assert_bitwise_equal([weights[0].numpy()], [values])


@np.errstate(invalid="ignore")
@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16])
@pytest.mark.parametrize("correction", [-128, -1, 0, 127])
def test_corrected_value_rounds_to_every_stored_value_and_encodes_again(dtype, correction):
    stored = np.arange(2**16, dtype=np.uint16).view(dtype.as_numpy_dtype)
    magnitudes = abs(stored.astype(np.float64))
    corrected = apply_correction(tf.constant(stored), tf.fill([2**16], np.int8(correction)))
    is_compared = ~(magnitudes < 1e-37) | (magnitudes == 0)
    np.testing.assert_array_equal(
        np.float32(corrected.numpy().astype(stored.dtype))[is_compared],
        np.float32(stored)[is_compared],
    )
    is_interior = (magnitudes > 1e-30) & (magnitudes < float(dtype.max))
    assert (compute_correction(corrected, dtype).numpy()[is_interior] == correction).all()


def create_compiled_model(bits, policy="bfloat16"):
    model = create_model(policy)
    model.compile(keras_opt.AdamW(0.01, use_ema=True, master_weight_bits=bits), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def train_batches(model):
    x = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")
    with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_sum(tf.square(model(x)))
    for _ in range(3):
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))


def copy_through_file(source, target, file_kind, directory):
    if file_kind == "checkpoint":
        path = tf.train.Checkpoint(model=source).write(str(directory / "checkpoint"))
        return tf.train.Checkpoint(model=target).read(path).expect_partial()
    source.save_weights(directory / "model.weights.h5")
    return target.load_weights(directory / "model.weights.h5")


@parametrize_bits
@pytest.mark.parametrize("policy", HALF_DTYPES)
@pytest.mark.parametrize("file_kind", ["keras", "weights", "checkpoint", "set_weights"])
def test_resumed_run_matches(bits, policy, file_kind, tmp_path):
    model, resumed = create_compiled_model(bits, policy), create_compiled_model(bits, policy)
    train_batches(model)
    if file_kind == "keras":
        model.save(tmp_path / "model.keras")
        resumed = keras.saving.load_model(tmp_path / "model.keras")
    elif file_kind == "set_weights":
        resumed.set_weights(model.get_weights())
        resumed.optimizer.set_weights(read_values(model.optimizer.variables))
    elif status := copy_through_file(model, resumed, file_kind, tmp_path):
        status.assert_consumed()
    train_batches(model)
    train_batches(resumed)
    assert_bitwise_equal(
        snapshot_state(resumed.optimizer, resumed.weights),
        snapshot_state(model.optimizer, model.weights),
    )


@pytest.mark.parametrize("file_kind", ["weights", "checkpoint"])
@pytest.mark.parametrize("saved_bits", [32, 24, 16])
def test_files_convert_between_precisions(file_kind, saved_bits, tmp_path):
    source = create_compiled_model(saved_bits)
    train_batches(source)
    targets = {bits: create_compiled_model(bits) for bits in {32, 24, 16} - {saved_bits}}
    for target in targets.values():
        copy_through_file(source, target, file_kind, tmp_path)
        assert_bitwise_equal(target.get_weights(), source.get_weights())
        assert target.optimizer.iterations.numpy() == 3
    # The second pass compares the averages.
    for _ in range(2):
        expected = read_masters(source.optimizer, source.weights)
        for bits, target in targets.items():
            tolerance = get_relative_spacing("bfloat16", bits) if bits < saved_bits else 0
            for a, b in zip(read_masters(target.optimizer, target.weights), expected, strict=True):
                np.testing.assert_allclose(a, b, tolerance)
        for model in source, *targets.values():
            model.optimizer.finalize_variable_values(model.trainable_variables)


def test_corrections_load_before_build(tmp_path):
    source, target = create_compiled_model(24), create_model("bfloat16", seed=1)
    train_batches(source)
    target.compile(keras_opt.AdamW(0.01, use_ema=True, master_weight_bits=24), "mse")
    copy_through_file(source, target, "checkpoint", tmp_path)
    target.optimizer.build(target.trainable_variables)
    assert_bitwise_equal(
        snapshot_state(target.optimizer, target.weights),
        snapshot_state(source.optimizer, source.weights),
    )


@parametrize_bits
def test_fuse_and_unfuse_keep_the_state(bits):
    weights, stock = create_variables(SHAPES, "float16"), keras.optimizers.SGD(momentum=0.5)
    apply_gradients(stock, weights, create_gradients(weights, 1))
    fused = keras_opt.fuse(stock, master_weight_bits=bits)
    assert fused.master_weight_bits == bits
    assert_bitwise_equal(
        read_values(keras_opt.unfuse(fused).variables), read_values(stock.variables)
    )


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 0), (16, 2**-8)])
def test_fuse_converts_corrections(bits, tolerance):
    optimizer, weights = train_weights("adam", "bfloat16", 24)
    converted = keras_opt.fuse(optimizer, master_weight_bits=bits)
    for a, b in zip(
        read_masters(converted, weights), read_masters(optimizer, weights), strict=True
    ):
        np.testing.assert_allclose(a, b, tolerance)


def test_reset_state_clears_the_corrections():
    optimizer, weights = train_weights("adam", "bfloat16", 24)
    optimizer.reset_state()
    assert_bitwise_equal(
        read_masters(optimizer, weights), [np.float32(x) for x in read_values(weights)]
    )


@parametrize_bits
def test_schedule_free_average_follows_its_float32_master(bits):
    results = []
    for master_weight_bits in bits, 32:
        weights = create_variables(SHAPES, "bfloat16")
        optimizer = keras_opt.ScheduleFreeAdamW(0.05, master_weight_bits=master_weight_bits)
        for _ in range(2):
            optimizer.restore_training_weights()
            apply_gradients(optimizer, weights, create_gradients(weights, 3))
            optimizer.finalize_variable_values(weights)
        results.append(read_masters(optimizer, weights))
    assert_within_rounding_noise(*results, "bfloat16", bits, 9)


def test_config_omits_the_default_and_accepts_numpy_integers():
    assert "master_weight_bits" not in keras_opt.SGD().get_config()
    config = json.loads(json.dumps(keras_opt.SGD(master_weight_bits=np.int64(24)).get_config()))
    assert keras_opt.SGD.from_config(config).master_weight_bits == 24


@pytest.mark.parametrize("value", [24.0, np.array(24)])
def test_integral_value_is_accepted(value):
    assert keras_opt.Adam(master_weight_bits=value).master_weight_bits == 24


@pytest.mark.parametrize("value", [8, 0, None, True, "16", 16.5, [16]])
def test_invalid_value_raises(value):
    with pytest.raises(ValueError, match="`master_weight_bits` must be 32, 24 or 16"):
        keras_opt.Adam(master_weight_bits=value)


def test_assignment_after_build_raises():
    optimizer, _ = train_weights("sgd", "bfloat16", 24)
    with pytest.raises(ValueError, match="Changing `master_weight_bits` from 24 to 16"):
        optimizer.master_weight_bits = 16


@parametrize_bits
def test_overridden_hook_raises_in_build(bits):
    optimizer = create_optimizer("adam", "fallback", master_weight_bits=bits)
    with pytest.raises(ValueError, match=f"`master_weight_bits={bits}`.* `update_step`"):
        optimizer.build(create_variables(SHAPES, "bfloat16"))
