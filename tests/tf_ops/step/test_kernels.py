"""The step kernels on every SIMD target, length, alignment and thread count."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tf_ops
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.subprocesses import call_with_thread_count
from tests.support.training import (
    OPTIMIZER_CONFIGS,
    apply_gradients,
    create_optimizer,
    create_variables,
    snapshot_state,
)
from tf_ops._runtime import simd
from tf_ops.step import compute_norm

CHUNK_SIZE = 1 << 16
LENGTHS = [
    0,
    1,
    2,
    3,
    4,
    7,
    8,
    15,
    16,
    17,
    31,
    33,
    255,
    256,
    257,
    4111,
    CHUNK_SIZE - 1,
    CHUNK_SIZE + 1,
    0,
]
TARGETS = list(simd.get_targets())


def train_on_lengths(config_name, dtype="float32", lengths=LENGTHS, **arguments):
    weights = create_variables([(n,) for n in lengths], dtype)
    rng = np.random.default_rng(1)
    batches = [[tf.cast(rng.normal(size=n), dtype) for n in lengths] for _ in range(3)]
    optimizer = create_optimizer(config_name, **arguments)
    apply_gradients(optimizer, weights, batches)
    return [*snapshot_state(optimizer, weights), optimizer.grad_norm.numpy()]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_adam_matches_numpy_at_boundary_lengths(target, dtype):
    rng = np.random.default_rng(0)
    w, m, v, g = ([rng.uniform(0.1, 1, n).astype(dtype) for n in LENGTHS] for _ in range(4))
    variables = [[tf.Variable(x) for x in column] for column in (w, m, v)]
    with simd.force_target(target):
        tf_ops.apply_adam(*variables, 0.5, 0.75, 0.125, 0.5, 0.75, 2.0**-10, g)
    m = [a + (b - a) / 2 for a, b in zip(m, g, strict=True)]
    v = [a + (b * b - a) / 4 for a, b in zip(v, g, strict=True)]
    w = [a - 0.125 * b / (np.sqrt(c) + 2.0**-10) for a, b, c in zip(w, m, v, strict=True)]
    for actual, expected in zip(variables, (w, m, v), strict=True):
        assert_close(actual, expected, 4 * np.finfo(dtype).eps)


VARIANTS = [
    *((config_name, "float32", {"clipnorm": 3.0}) for config_name in OPTIMIZER_CONFIGS),
    ("schedule_free", "float32", {}),
    ("ftrl_regularized", "float64", {"global_clipnorm": 3.0}),
    ("lamb", "float64", {"gradient_accumulation_steps": 2}),
    ("adamw", "float16", {"use_ema": True, "clipvalue": 1.0}),
    ("adamw", "bfloat16", {"state_dtype": "bfloat16", "use_ema": True}),
    ("amsgrad", "float32", {"state_dtype": "int8", "global_clipnorm": 1.0}),
]


@pytest.mark.parametrize(("config_name", "dtype", "arguments"), VARIANTS, ids=str)
def test_simd_targets_are_bitwise_equal(config_name, dtype, arguments):
    lengths = [0, 3, 16, 17, 257, 4111]
    expected = train_on_lengths(config_name, dtype, lengths, **arguments)
    for target in TARGETS[1:]:
        with simd.force_target(target):
            assert next(iter(simd.get_targets())) == target
            assert_bitwise_equal(
                train_on_lengths(config_name, dtype, lengths, **arguments), expected
            )


def hash_results():
    """Returns a hash of the results of runs that are large enough to use several threads."""
    lengths = [0, 5 * CHUNK_SIZE + 3, 17, 9 * CHUNK_SIZE, 0]
    arrays = [
        x
        for config_name, *rest, arguments in VARIANTS[-6:]
        for x in train_on_lengths(config_name, *rest, lengths, **arguments)
    ]
    rng = np.random.default_rng(0)
    for lazy in False, True:
        (table,) = create_variables([(20_000, 33)])
        slices = tf.IndexedSlices(
            tf.constant(rng.normal(size=(30_000, 33)), tf.float32),
            tf.constant(rng.integers(20_000, size=30_000)),
        )
        optimizer = create_optimizer("lamb", lazy=lazy, global_clipnorm=1.0)
        arrays += apply_gradients(optimizer, [table], [[slices]] * 2, "xla")
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def test_results_are_independent_of_thread_count():
    single_threaded, multi_threaded = (
        call_with_thread_count(hash_results, thread_count) for thread_count in (1, 7)
    )
    assert len(single_threaded) == 64
    assert single_threaded == multi_threaded


@pytest.mark.parametrize("target", TARGETS)
def test_unaligned_gradient_is_applied(target):
    for n in 1, 17, 256, 1001:
        array = np.arange(n + 1, dtype=np.float32)[1:]
        gradient = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        assert np.asarray(memoryview(gradient)).ctypes.data % 8 == 4
        weight = tf.Variable(tf.zeros([n]))
        with simd.force_target(target):
            tf_ops.apply_gradient_descent(weight, 1.0, gradient)
        assert_bitwise_equal([weight.numpy()], [-array])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_conversions_match_numpy_for_all_values(target, dtype):
    all_values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    float32_values = all_values.astype(np.float32)
    is_normal = ~(np.abs(float32_values) < 1e-30) | (float32_values == 0)
    with np.errstate(all="ignore"), simd.force_target(target):
        for fraction in 0, 2.0**-11, 2.0**-8, 0.3:
            weight = tf.Variable(all_values)
            tf_ops.apply_gradient_descent(weight, 1.0, np.float32(-fraction) * float32_values)
            expected = (
                (float32_values + np.float32(fraction) * float32_values)
                .astype(dtype)
                .astype(np.float32)
            )
            np.testing.assert_array_equal(
                weight.numpy().astype(np.float32)[is_normal], expected[is_normal]
            )


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", 1e37), ("float32", 1e-36), ("float64", 1e300), ("float64", 1e-300)],
)
def test_norms_neither_overflow_nor_underflow(dtype, scale):
    gradient = np.zeros(3 * CHUNK_SIZE, dtype)
    gradient[[5, -1]] = 3 * scale, 4 * scale
    norm = compute_norm(tf.constant(gradient))
    np.testing.assert_allclose(norm.numpy() / scale, 5, 1e-6)


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
def test_gradient_near_float32_max_is_clipped(clip):
    (weight,) = create_variables([(2,)])
    weight.assign([0, 0])
    apply_gradients(
        create_optimizer("sgd", learning_rate=1.0, **{clip: 1.0}),
        [weight],
        [[tf.constant([2.4e38, 3.2e38])]],
    )
    assert_close([weight], [[-0.6, -0.8]])


def test_shared_buffers_are_never_modified():
    array = np.ones(1000, np.float32)
    weight = tf.Variable(array)
    for mode in "eager", "graph", "xla":
        snapshot, view = weight.read_value(), np.asarray(memoryview(weight.value()))
        before = snapshot.numpy().copy()
        apply_gradients(create_optimizer("sgd"), [weight], [[snapshot]], mode)
        assert_bitwise_equal([snapshot.numpy(), view], [before, before])
        assert_close([weight], [before * 0.99])
    assert (array == 1).all()


def test_unshared_buffer_is_updated_in_place():
    weight = tf.Variable(tf.ones([1000]))
    get_address = lambda: np.asarray(memoryview(weight.value())).ctypes.data  # noqa: E731
    optimizer = create_optimizer("adam")
    optimizer.apply([tf.ones([1000])], [weight])
    before = get_address()
    optimizer.apply([tf.ones([1000])], [weight])
    assert get_address() == before
