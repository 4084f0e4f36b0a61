"""Every form of the Newton-Schulz iteration agrees with its effect on the singular values."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.precision import use_tensor_float_32
from tf_ops import step

NEWTON_SCHULZ = step.NewtonSchulz((3.4445, -4.775, 2.0315), 5, None)


def create_case(shape):
    """Returns matrices from well-conditioned to rank-deficient, and their exact results."""
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    rank = np.arange(1.0, min(shape) + 1)
    values = np.stack([1 + 1 / rank, 1 / rank, rank**-2, 1e-8 ** (rank / rank[-1]), rank < 5])
    results = values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-7)
    for _ in range(5):
        results = 3.4445 * results - 4.775 * results**3 + 2.0315 * results**5
    return [left * x[:, None, :] @ right for x in (values, results)]


def compute_errors(actual, expected):
    difference = np.float64(actual) - expected
    return np.linalg.norm(difference, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))


# The last two shapes have products in panels, of unequal sizes, which XLA compiles.
@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32), (385, 385), (600, 385)])
def test_float32_is_accurate(shape):
    matrices, expected = create_case(shape)
    actual = NEWTON_SCHULZ.orthogonalize(tf.constant(matrices, tf.float32), "/device:CPU:0")
    np.testing.assert_array_less(compute_errors(actual, expected), [5e-5, 1e-3, 2e-3, 2e-3, 2e-3])


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32)])
def test_float16_is_stable(shape):
    matrices, expected = create_case(shape)
    actual = NEWTON_SCHULZ.iterate(tf.constant(matrices, tf.float32), tf.float16, is_on_gpu=True)
    np.testing.assert_array_less(compute_errors(actual, expected), [0.02, 0.02, 0.03, 0.05, 0.1])
    assert np.linalg.norm(np.float64(actual), 2, axis=(1, 2)).max() < 1.25


def test_float16_replaces_only_tensor_float_32():
    gpu, cpu = "/device:GPU:0", "/device:CPU:0"
    assert NEWTON_SCHULZ.select_dtype(tf.float32, gpu) == tf.float16
    assert NEWTON_SCHULZ.select_dtype(tf.float64, gpu) == tf.float64
    assert NEWTON_SCHULZ.select_dtype(tf.float32, cpu) == tf.float32
    with use_tensor_float_32(False):
        assert NEWTON_SCHULZ.select_dtype(tf.float32, gpu) == tf.float32
