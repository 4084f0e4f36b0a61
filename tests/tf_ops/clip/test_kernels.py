"""The clipping kernels: SIMD targets, remainders, threads, buffer reuse and raw ops."""

import hashlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_ops
from tests.support.clip_reference import (
    DTYPES,
    assert_close,
    call_with_gradients,
    compute_clip_by_norm,
    compute_clip_by_value,
    random_normal,
    to_float64,
)
from tests.support.subprocesses import call_with_thread_count
from tf_ops._build import loader
from tf_ops._runtime import simd

LENGTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 1023, 1024, 1025, 2**16 + 1]
# Shapes and axes that are each partitioned into tasks differently.
LARGE_CASES = [
    ((1_100_003,), None),
    ((3, 400_001), [1]),
    ((1100, 1031), [1]),
    ((1100, 1031), [0]),
    ((400_001, 3), [0]),
    ((400_001, 3), [1]),
    ((3, 400_001), [0]),
    ((5, 300, 769), [1]),
    ((300, 5, 769), [0, 2]),
    ((7, 9, 11, 13, 131), [1, 3]),
]


def run_all_kernels(x, axes, check):
    """Returns the bytes of every kernel's outputs. If `check`, also compares them with NumPy."""
    grad = random_normal(x.shape, x.dtype, 1)
    norms = np.sqrt(np.sum(to_float64(x) ** 2, axes and tuple(axes), keepdims=True))
    clip_norm = tf.constant(np.median(norms) * 0.99)
    low, high = -abs(random_normal(norms.shape, x.dtype, 2)), tf.constant(0.5, x.dtype)
    results = [
        *call_with_gradients(lambda *a: tf_ops.clip_by_norm(*a, axes), [x, clip_norm], grad),
        *call_with_gradients(
            lambda t, c: tf_ops.clip_by_global_norm([t], c)[0][0], [x, clip_norm], grad
        ),
        *call_with_gradients(tf_ops.clip_by_value, [x, low, high], grad),
        *call_with_gradients(lambda t: tf_ops.global_norm([t]), [x], None),
    ]
    if check:
        norm = np.linalg.norm(to_float64(x))
        expected = [
            *compute_clip_by_norm(x, clip_norm, axes, grad),
            *compute_clip_by_norm(x, clip_norm, None, grad),
            *compute_clip_by_value(x, low, high, grad),
            norm,
            to_float64(x) / norm,
        ]
        for i, (actual, expected_value) in enumerate(zip(results, expected, strict=True)):
            # These gradients can cancel to zero, so offset them to keep the tolerance meaningful.
            if i in (1, 4):
                actual, expected_value = actual + grad, expected_value + to_float64(grad)
            assert_close(actual, expected_value, 100 if x.dtype == tf.float64 else 2)
    return [result.numpy().tobytes() for result in results]


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("axes", [None, [0], [1]])
def test_simd_targets_are_correct_and_bitwise_equal_at_every_length(dtype, axes):
    for length in LENGTHS:
        x = random_normal([3, length], dtype)
        expected_bytes = run_all_kernels(x, axes, check=True)
        for target in simd.get_targets():
            with simd.force_target(target):
                assert run_all_kernels(x, axes, check=False) == expected_bytes, (target, length)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_short_rows_reduced_by_column_are_bitwise_equal_on_simd_targets(dtype):
    for shape in (17, 2), (1001, 3), (149, 7), (300, 15), (3, 900, 3), (4, 256, 8):
        x, axes = random_normal(shape, dtype), [len(shape) - 2]
        expected_bytes = run_all_kernels(x, axes, check=True)
        for target in simd.get_targets():
            with simd.force_target(target):
                assert run_all_kernels(x, axes, check=False) == expected_bytes, (target, shape)


@pytest.mark.parametrize("shape, axes", LARGE_CASES, ids=str)
def test_tensors_split_into_many_tasks_match_numpy(shape, axes):
    run_all_kernels(random_normal(shape, tf.float32), axes, check=True)


def hash_large_results():
    digest = hashlib.sha256()
    for shape, axes in LARGE_CASES:
        digest.update(b"".join(run_all_kernels(random_normal(shape), axes, check=False)))
    return digest.hexdigest()


def test_one_thread_and_many_threads_are_bitwise_equal():
    single_threaded, multi_threaded = (
        call_with_thread_count(hash_large_results, thread_count) for thread_count in (1, 5)
    )
    assert len(single_threaded) == 64 and single_threaded == multi_threaded


def get_address(t):
    return np.from_dlpack(t).ctypes.data


@pytest.mark.parametrize("target", simd.get_targets())
@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64], ids=lambda d: d.name)
def test_unaligned_tensor_matches_aligned_tensor(target, dtype):
    aligned = random_normal([2, 3, 345], dtype)
    # Unlike `tf.slice`, DLPack does not copy an unaligned view.
    x = tf.experimental.dlpack.from_dlpack(aligned.numpy()[1].__dlpack__())
    assert get_address(x) % 16
    with simd.force_target(target):
        for function in (
            lambda t: tf_ops.clip_by_norm(t, 1.0, [0]),
            lambda t: tf_ops.clip_by_global_norm([t], 1.0)[0][0],
            lambda t: tf_ops.clip_by_value(t, -1.0, 1.0),
        ):
            np.testing.assert_array_equal(function(x), function(aligned[1]))


CLIP_FUNCTIONS = {
    "norm": lambda t, clip_norm: tf_ops.clip_by_norm(t, clip_norm, [1]),
    "global": lambda t, clip_norm: tf_ops.clip_by_global_norm([t], clip_norm)[0][0],
    "value": lambda t, bound: tf_ops.clip_by_value(t, -bound, bound),
}


@pytest.mark.parametrize("name", CLIP_FUNCTIONS)
def test_unclipped_input_is_forwarded_without_copy(name):
    x, grad = random_normal([300, 400]), random_normal([300, 400], seed=1)
    clipped, gradient = call_with_gradients(lambda t: CLIP_FUNCTIONS[name](t, 1e3), [x], grad)
    assert (get_address(clipped), get_address(gradient)) == (get_address(x), get_address(grad))


@pytest.mark.parametrize("name", CLIP_FUNCTIONS)
def test_shared_input_is_not_modified(name):
    x, grad = random_normal([30, 40]), random_normal([30, 40], seed=1)
    tf.function(lambda: call_with_gradients(lambda t: CLIP_FUNCTIONS[name](t, 0.1), [x], grad))()
    np.testing.assert_array_equal(
        [x, grad], [random_normal([30, 40]), random_normal([30, 40], seed=1)]
    )


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", CLIP_FUNCTIONS)
def test_temporary_is_clipped_in_place(name, dtype):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(dtype, [30, 41])
        values, trace = np.linspace(-1, 2, 1230).reshape(30, 41), tf.compat.v1.RunMetadata()
        options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
        result = session.run(
            CLIP_FUNCTIONS[name](tf.negative(x, "temporary"), 0.1), {x: values}, options, trace
        )
    first_outputs = {
        node.node_name: node.output[0].tensor_description.allocation_description.ptr
        for node in trace.step_stats.dev_stats[0].node_stats
        if "= KerasOpt" in node.timeline_label or node.node_name == "temporary"
    }
    assert len(first_outputs) == 2 and len(set(first_outputs.values()) - {0}) == 1
    np.testing.assert_array_equal(result, CLIP_FUNCTIONS[name](-tf.constant(values, dtype), 0.1))


@pytest.mark.parametrize("target", simd.get_targets())
def test_output_larger_than_cache_is_correct(target):
    x = np.arange(2**23 + 1027, dtype=np.float32)
    with simd.force_target(target):
        (clipped,), _ = tf_ops.clip_by_global_norm([x], 1.0, use_norm=4.0)
    assert np.array_equal(clipped, x / 4)


@pytest.mark.parametrize("target", simd.get_targets())
@pytest.mark.parametrize("clip_norm", [0.0, 1e-30, 1.5, 1e300, np.inf])
@pytest.mark.parametrize("outlier", [0.0, 1e-30, 1e30, np.inf, np.nan])
def test_scalar_clip_norm_equals_per_row_clip_norm(target, clip_norm, outlier):
    """Only a scalar `clip_norm` has its scale factors computed with SIMD."""
    x = random_normal((64, 3), tf.float32).numpy()
    typical = x.copy()
    x[37] = outlier

    def run_clip(t, grad, shape):
        clip_norms = np.full(shape, clip_norm)
        return call_with_gradients(
            lambda t: tf_ops.clip_by_norm(t, clip_norms, [1]), [tf.constant(t)], grad
        )

    with simd.force_target(target):
        for t, grad in (x, typical[::-1]), (typical[::-1], x):
            scalar_results, per_row_results = (
                run_clip(t, tf.constant(grad), shape) for shape in [(), (64, 1)]
            )
            np.testing.assert_array_equal(scalar_results, per_row_results)
            # With one more row, the row count is not a multiple of the vector width.
            extended = [np.concatenate([a, a[:1]]) for a in (t, grad)]
            extended_results = run_clip(extended[0], tf.constant(extended[1]), ())
            np.testing.assert_array_equal(
                scalar_results, [result[:64] for result in extended_results]
            )


def test_last_element_is_clipped():
    x = np.zeros(2**20 + 5, np.float32)
    x[-1] = 2
    assert tf_ops.clip_by_value(x, -1, 1)[-1] == 1


SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 17]), max_size=4)
VALUES = st.sampled_from([1.0, 1.0, 0.25, 0.0, -1.0, 1e300, 1e-300, float("nan"), float("inf")])
INTEGERS = st.one_of(st.integers(-2, 2), st.sampled_from([-(2**63), 5, 2**31, 2**63 - 1]))
ATTRIBUTES = {
    "axes": st.lists(INTEGERS, max_size=2),
    "invert_axes": st.booleans(),
    "measured": st.booleans(),
    "batch_dims": st.one_of(st.just(0), INTEGERS),
    "wrt": st.sampled_from(["t", "clip_value_min", "clip_value_max", "grad"]),
}
# Maps an op to its input codes and its attribute names. The codes are "t" (a tensor with the shape
# of `t`), "l" (a list of such tensors), "f" (a float64 tensor) and "b" (a bound).
RAW_OPS = {
    "clip_by_norm": ("tf", "axes invert_axes"),
    "clip_by_norm_grad": ("ttfff", "axes invert_axes"),
    "global_norm": ("l", "batch_dims"),
    "global_norm_grad": ("lff", "batch_dims"),
    "clip_by_global_norm": ("lf", "batch_dims"),
    "clip_by_given_norm": ("lff", "batch_dims"),
    "clip_by_global_norm_grad": ("llfff", "batch_dims measured"),
    "clip_by_value": ("tbb", ""),
    "clip_by_value_grad": ("ttbb", "wrt"),
}


@pytest.mark.parametrize("name", RAW_OPS)
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_raw_op_rejects_invalid_input_or_matches_shape_function(name, data):
    draw = data.draw
    input_codes, attribute_names = RAW_OPS[name]
    shape = draw(SHAPES)
    dtype = draw(st.sampled_from(DTYPES))
    tensor_count = draw(st.integers(1, 3))
    # Most shapes are compatible, so that invalid values reach the checks after the shape check.
    broadcast_shape = draw(st.sampled_from([[], shape[:1], shape, [1] * len(shape)]))

    def draw_tensor(default_shape, dtype):
        sizes = default_shape if draw(st.integers(0, 7)) else draw(SHAPES)
        return tf.cast(np.full(sizes, draw(VALUES)), dtype)

    generators = {
        "t": lambda: draw_tensor(shape, dtype),
        "l": lambda: [draw_tensor(shape, dtype) for _ in range(tensor_count)],
        "f": lambda: draw_tensor(broadcast_shape, tf.float64),
        "b": lambda: draw_tensor(broadcast_shape, dtype),
    }
    inputs = [generators[code]() for code in input_codes]
    attributes = {key: draw(ATTRIBUTES[key]) for key in attribute_names.split()}

    def get_output_shapes():
        try:
            op = getattr(loader.raw_ops, f"keras_opt_{name}")
            return [x.shape for x in tf.nest.flatten(op(*inputs, **attributes))]
        except tf.errors.InvalidArgumentError, ValueError:
            return None

    computed = get_output_shapes()
    inputs = tf.nest.map_structure(lambda x: x.numpy(), inputs)
    with tf.Graph().as_default():
        inputs = tf.nest.map_structure(tf.constant, inputs)
        inferred = get_output_shapes()
    assert computed is None or computed == inferred


def test_unsupported_shapes_are_rejected():
    with pytest.raises(tf.errors.InvalidArgumentError, match="more than 12 runs"):
        tf_ops.clip_by_norm(tf.ones([2] * 13), 1.0, range(0, 13, 2))
    empty = tf.reshape(tf.zeros([0]), tf.constant([0, 2**40, 2**40], tf.int64))
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf_ops.clip_by_norm(empty, 1.0, [0])
