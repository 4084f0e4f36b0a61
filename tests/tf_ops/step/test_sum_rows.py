"""Summation of the rows of a sparse gradient that have the same index."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from tests import cuda_emulator
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import MODES, compile_for_mode, read_values, record_kernels
from tf_ops._runtime import cuda
from tf_ops.step import NO_ROW, coalesce_gradients, sum_duplicate_rows

# The row count, row shape and index count of each table.
TABLES = [
    (5000, (), 3000),
    (64, (3,), 1),
    (9, (2,), 0),
    (65, (2, 16), 1024),
    (100_000, (7,), 100),
    (300, (0,), 5),
    (40, (1100,), 300),
    (700, (9,), 4500),
]


def compute_expected_sums(values, indices):
    unique, inverse_indices = np.unique(indices, return_inverse=True)
    sums = np.zeros(values.shape, np.promote_types(values.dtype, "float32"))
    sums[: len(unique)] = -0.0
    np.add.at(sums, inverse_indices, values.astype(sums.dtype))
    return [sums, np.int64([*unique, *[NO_ROW] * (len(indices) - len(unique))])]


def coalesce_tables(tables, values, indices):
    gradients = [tf.IndexedSlices(*map(tf.constant, x)) for x in zip(values, indices, strict=True)]
    names = [f"table {i}" for i in range(len(tables))]
    return tf.nest.flatten(coalesce_gradients(gradients, tables, names))


@pytest.mark.parametrize("width", [1, 10, 16, 300])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("max_index", [0, 900, 2**40, 2**63 - 2])
def test_duplicate_rows_are_summed_in_input_order(max_index, dtype, width):
    rng, index_count = np.random.default_rng(0), 9000
    index_pool = np.append(rng.integers(0, max_index, 5000, endpoint=True), [max_index] * 2000)
    indices = rng.choice(index_pool, index_count)
    rows = rng.normal(size=(index_count, width)).astype(dtype)
    actual = sum_duplicate_rows(rows, indices, None, "table")
    assert_bitwise_equal(read_values(actual), compute_expected_sums(rows, indices))


@pytest.mark.parametrize("width", [1, 3, 4, 10, 32])
@pytest.mark.parametrize("row_count", [1, 64, 65, 100_000])
def test_narrow_rows_of_a_bounded_table_are_summed_in_input_order(row_count, width):
    rng = np.random.default_rng(0)
    indices = np.append(rng.integers(row_count, size=999), row_count - 1)
    rows = rng.normal(size=(1000, width)).astype("float32") * (rng.random((1000, 1)) < 0.9)
    actual = sum_duplicate_rows(rows, indices, row_count)
    assert_bitwise_equal(read_values(actual), compute_expected_sums(rows, indices))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backend", [contextlib.nullcontext, cuda_emulator.run_on_emulator])
def test_one_call_sums_the_rows_of_all_tables(backend, mode):
    rng = np.random.default_rng(0)
    tables = [tf.Variable(tf.zeros([row_count, *shape])) for row_count, shape, _ in TABLES]
    indices = [np.int32(rng.zipf(1.5, count) % row_count) for row_count, _, count in TABLES]
    # Integer values sum exactly in any order.
    values = [np.float32(rng.integers(1, 9, (count, *shape))) for _, shape, count in TABLES]
    with tf.device("CPU"), backend(), record_kernels() as kernel_names:
        actual = compile_for_mode(mode, lambda: coalesce_tables(tables, values, indices))()
    assert kernel_names == ["SumRowsN"]
    expected = tf.nest.flatten(list(map(compute_expected_sums, values, indices, strict=True)))
    assert_bitwise_equal(read_values(actual), expected)


def test_gradients_with_different_dtypes_keep_their_order():
    tables = [tf.Variable(tf.zeros([4]))] * 4
    values = [np.array([1, 2, i], x) for i, x in enumerate(["float32", "float16"] * 2)]
    indices = [np.array([3, 0, 3], x) for x in ["int32", "int32", "int32", "int64"]]
    expected = tf.nest.flatten(list(map(compute_expected_sums, values, indices, strict=True)))
    assert_bitwise_equal(read_values(coalesce_tables(tables, values, indices)), expected)


def test_launch_count_does_not_depend_on_table_count():
    table, launch_counts = tf.Variable(tf.zeros([50])), []
    for count in 1, 26:
        before = cuda.get_launch_count()
        with cuda_emulator.run_on_emulator():
            coalesce_tables([table] * count, [np.ones(9, "float32")] * count, [range(9)] * count)
        launch_counts.append(cuda.get_launch_count() - before)
    assert launch_counts[0] == launch_counts[1]


@pytest.mark.parametrize("invalid_index", [-1, 10])
@pytest.mark.parametrize("width", [2, 40])
def test_invalid_index_names_its_table(width, invalid_index):
    tables = [tf.Variable(tf.zeros([row_count, width])) for row_count in (20, 10, 20)]
    arguments = tables, [np.ones([2, width], "float32")] * 3, [[0, 15], [invalid_index, 3], [1, 1]]
    message = rf"'table 1' has the index {invalid_index}, which is not in \[0, 10\)"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        coalesce_tables(*arguments)
    with cuda_emulator.run_on_emulator():
        rows = read_values(coalesce_tables(*arguments)[1::2])
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            coalesce_tables(*arguments)
    assert [x.tolist() for x in rows] == [[0, 15], [-1, NO_ROW], [1, NO_ROW]]
