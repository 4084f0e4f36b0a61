"""Compares the CUDA kernels with the CPU kernels, on the emulator and on a GPU if present."""

import re

import numpy as np
import pytest
import tensorflow as tf

import keras_opt
import tf_ops
from tests import cuda_emulator
from tests.support.assertions import assert_bitwise_equal
from tests.support.cuda_cases import CLIP_CASES, STEP_CASES, create_indexed_slices
from tests.support.training import (
    MODES,
    apply_gradients,
    create_optimizer,
    create_variables,
    read_values,
    snapshot_state,
)
from tf_ops import step
from tf_ops._build import loader
from tf_ops._runtime import cuda

requires_gpu = pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")


@pytest.fixture(autouse=True)
def run_on_cpu_and_check_deferred_errors():
    with tf.device("CPU"):
        yield
    assert not loader.native.keras_opt_cuda_take_fault()


def assert_matches_cpu(actual, expected):
    """Only float64 sums differ in summation order, so other dtypes must be bitwise equal."""
    assert len(actual) == len(expected)
    for i, (a, b) in enumerate(
        zip(map(np.asarray, actual), map(np.asarray, expected), strict=True)
    ):
        if a.dtype == np.float64:
            tolerance = 1e-13 * np.abs(b).max(initial=0)
            np.testing.assert_allclose(a, b, 1e-12, tolerance, False, f"item {i}", strict=True)
        else:
            assert_bitwise_equal([a], [b])


@pytest.mark.parametrize("name", [*STEP_CASES, *CLIP_CASES])
def test_emulated_kernels_match_cpu(name):
    run_case = (STEP_CASES | CLIP_CASES)[name]
    with cuda_emulator.run_on_emulator():
        actual = run_case()
    assert_matches_cpu(actual, run_case())


@requires_gpu
@pytest.mark.parametrize("name", [*STEP_CASES, *CLIP_CASES])
def test_gpu_kernels_match_cpu(name):
    run_case = (STEP_CASES | CLIP_CASES)[name]
    assert cuda.get_unavailable_reason() is None
    before = cuda.get_launch_count()
    with tf.device("GPU"):
        actual = run_case()
    assert cuda.get_launch_count() > before
    # The bias corrections use `pow`, which a GPU may round differently.
    for a, b in zip(actual, run_case(), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.isclose(a, b, 1e-4, 1e-6 * np.abs(b).max(initial=0)).sum() >= 0.999 * a.size


@pytest.mark.parametrize("config_name", ["adamw", "lamb"])
def test_dense_xla_step_is_capturable_and_fits_in_its_workspace(config_name):
    weights = create_variables([(8193,), (1,), (3, 70_000)] + [(2,)] * 30)
    optimizer = keras_opt.LossScaleOptimizer(create_optimizer(config_name, global_clipnorm=1.0))
    gradients = [tf.ones(weight.shape) for weight in weights]
    optimizer.build(weights)
    run_step = tf.function(lambda grads: optimizer.apply(grads), jit_compile=True)
    # The emulator counts every copy from host memory as a synchronization, which fails the test.
    with cuda_emulator.run_on_emulator():
        run_step(gradients)
    assert optimizer.iterations.numpy() == 1
    hlo = run_step.experimental_get_compiler_ir(gradients)("hlo")
    assert re.findall(r'custom_call_target="(keras_opt\w*)"', hlo) == ["keras_opt_capturable"] * 3


def test_launch_count_is_independent_of_tensor_count():
    def count_launches(tensor_count):
        weights = [tf.Variable([1.0, 2.0]) for _ in range(tensor_count)]
        before = cuda.get_launch_count()
        clipped, _ = tf_ops.clip_by_global_norm(
            [tf.constant([3.0, 4.0])] * tensor_count, tensor_count**0.5
        )
        tf_ops.apply_gradient_descent(weights, 1.0, clipped)
        np.testing.assert_allclose(read_values(weights), [[0.4, 1.2]] * tensor_count, 1e-6)
        return cuda.get_launch_count() - before

    # With 500 tensors, the descriptor table is uploaded in several parts.
    with cuda_emulator.run_on_emulator():
        assert count_launches(500) == count_launches(1) == 5


def test_result_is_independent_of_thread_order():
    gradient = tf.random.stateless_normal([100_000], [1, 2])
    with cuda_emulator.run_on_emulator():
        first = step.compute_norm(gradient)
        # The emulator reverses its thread order at each launch, and this call is one launch.
        tf_ops.clip_by_value([1.0], 0.0, 1.0)
        assert step.compute_norm(gradient).numpy() == first.numpy()


@pytest.mark.parametrize("index_count", [1, 255, 256, 257, 1500, 70_000])
def test_rows_are_sorted_and_summed_for_any_index_count(index_count):
    rng = np.random.default_rng(0)
    # A few indices are very frequent. Integer values sum exactly in any order.
    indices = rng.zipf(1.2, index_count) % 5000 * 2**33
    rows = rng.integers(-9, 9, (index_count, 2)).astype("float32")
    with cuda_emulator.run_on_emulator():
        actual = read_values(step.sum_duplicate_rows(rows, indices))
    assert_bitwise_equal(actual, read_values(step.sum_duplicate_rows(rows, indices)))


def test_unaligned_gradient_is_applied():
    array = np.arange(1025, dtype=np.float32)[1:]
    gradient = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    weight = tf.Variable(0 * array)
    assert np.asarray(memoryview(gradient)).ctypes.data % 8 == 4
    with cuda_emulator.run_on_emulator():
        tf_ops.apply_gradient_descent(weight, 1.0, gradient)
    assert_bitwise_equal(read_values([weight]), [-array])


def test_tensor_sharing_weight_buffer_is_not_modified():
    weight = tf.Variable([1.0, 2.0])
    snapshot = weight.read_value()
    with cuda_emulator.run_on_emulator():
        tf_ops.apply_gradient_descent(weight, 0.5, snapshot)
        updated = tf_ops.gradient_descent_update(snapshot, 0.25, snapshot)
    assert np.array(read_values([snapshot, weight, updated])).tolist() == [
        [1, 2],
        [0.5, 1],
        [0.75, 1.5],
    ]


@pytest.mark.parametrize(("mode", "index"), list(zip(MODES, [-1, 9, 2**40], strict=True)))
def test_invalid_index_skips_step_and_next_step_raises(mode, index):
    weights = create_variables([(9, 4)])
    # Two devices need two Apply calls, and only one of them receives the invalid index.
    with tf.device("CPU:0" if mode == "xla" else "CPU:1"):
        weights += create_variables([(4,)])
    optimizer = keras_opt.LossScaleOptimizer(create_optimizer("adam", global_clipnorm=1.0))
    optimizer.build(weights)
    before = snapshot_state(optimizer, weights)
    valid = [create_indexed_slices((9, 4), np.random.default_rng(0)), tf.ones([4])]
    invalid = [tf.IndexedSlices(tf.ones([2, 4]), tf.constant([3, index], tf.int64)), tf.ones([4])]
    with cuda_emulator.run_on_emulator():
        apply_gradients(optimizer, weights, [invalid], mode)
        assert_bitwise_equal(snapshot_state(optimizer, weights), before)
        assert optimizer.skipped_steps.numpy() == 1
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"'w0' has the index {index},"):
            apply_gradients(optimizer, weights, [valid], mode)
        assert_bitwise_equal(snapshot_state(optimizer, weights), before)
        apply_gradients(optimizer, weights, [valid], mode)
    assert optimizer.iterations.numpy() == 1


def test_invalid_index_cancels_update_on_all_devices_and_warns_at_exit():
    table = tf.Variable(tf.ones([3, 2]), name="table")
    with tf.device("CPU:1"):
        other = tf.Variable(1.0)
    gradients = [tf.IndexedSlices(tf.ones([1, 2]), tf.constant([3])), 1.0]
    with cuda_emulator.run_on_emulator():
        tf_ops.apply_gradient_descent([table, other], 1.0, gradients)
    assert table.numpy().min() == other.numpy() == 1
    with pytest.warns(UserWarning, match="'table:0' has the index 3"):
        cuda.report_deferred_errors()


@pytest.mark.parametrize("rows", [[2, 1], [1, 1], [0, 3], [-2, 0], [step.NO_ROW, 0]])
def test_raw_call_with_invalid_rows_writes_nothing(rows):
    table = tf.Variable(tf.ones([3, 2]))
    entry = step.Entry("table", table, step.SummedRows(tf.ones([2, 2]), rows), lazy=True)
    scalars = step.Scalars(learning_rate=1.0).pack(step.SGD, {"momentum": 0.0, "nesterov": False})
    with cuda_emulator.run_on_emulator():
        step.apply_updates([entry], step.SGD, scalars, tf.constant([[0, 0, 1]], tf.float64))
    assert table.numpy().min() == 1
    with pytest.warns(UserWarning, match="`rows` must be sorted"):
        cuda.report_deferred_errors()


@pytest.mark.parametrize(
    ("name", "clip"),
    [
        ("clip_norm", lambda x, invalid: tf_ops.clip_by_norm(x, invalid)),
        ("use_norm", lambda x, invalid: tf_ops.clip_by_global_norm([x], 1.0, invalid)[0][0]),
        ("clip_value_min", lambda x, invalid: tf_ops.clip_by_value(x, invalid, 2 * invalid)),
    ],
)
def test_invalid_clip_argument_returns_nan_and_next_call_raises(name, clip):
    x = tf.constant([3.0, 4.0])
    with cuda_emulator.run_on_emulator():
        assert np.isnan(clip(x, tf.constant(-1.5))).all()
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"earlier.*`{name}`.* -1.5"):
            tf_ops.clip_by_norm(x, 1.0)
        np.testing.assert_allclose(tf_ops.clip_by_norm(x, 1.0), [0.6, 0.8])


def test_negative_index_yields_sentinel_row_and_deferred_error():
    with cuda_emulator.run_on_emulator():
        sums, rows = read_values(step.sum_duplicate_rows(tf.ones([2, 1]), [1, -3], name="t"))
        with pytest.raises(tf.errors.InvalidArgumentError, match="'t' has the index -3"):
            tf_ops.clip_by_norm(sums, 1.0)
    assert rows.tolist() == [-1, step.NO_ROW]
    np.testing.assert_array_equal(sums, [[np.nan], [0]])
