"""The Apply kernel on half-precision weights with a correction byte, or with no master."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from tests import cuda_emulator
from tests.support.assertions import assert_bitwise_equal
from tests.tf_ops.runtime.test_cuda_compiler import compile_images
from tf_ops import step
from tf_ops._runtime import simd

pytestmark = pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])


@pytest.fixture(autouse=True)
def run_on_cpu():
    with tf.device("CPU"):
        yield


def subtract_gradient(stored, corrections, gradient, step_count=0):
    """Returns the weight, and its corrections if any, after an SGD step with a rate of 1."""
    weight = tf.Variable(stored)
    master = None if corrections is None else tf.Variable(corrections)
    entry = step.Entry("w", weight, gradient, master=master, lazy=True)
    entry.round_weight_stochastically = master is None
    scalars = step.Scalars(learning_rate=1.0, step_count=float(step_count))
    packed = scalars.pack(step.SGD, dict.fromkeys(step.SGD.arguments, 0.0))
    step.apply_updates([entry], step.SGD, packed, np.array([[0.0, 0.0, 1.0]]))
    return [x.numpy() for x in (weight, master) if x is not None]


def decode_weight(stored, corrections=None):
    """Interpolates between `stored` and its neighbor in the direction of the correction."""
    values = stored.astype(np.float64)
    if corrections is None:
        return values
    neighbors = (stored.view(np.int16) + np.sign(corrections)).view(stored.dtype)
    return values + (neighbors.astype(np.float64) - values) * abs(corrections.astype(int)) / 256


def create_corrections(shape, bits):
    return np.zeros(shape, np.int8) if bits == 24 else None


@np.errstate(invalid="ignore")
@pytest.mark.parametrize("correction", [None, -128, -1, 0, 1, 127])
def test_zero_gradient_keeps_every_stored_value_under_any_correction(dtype, correction):
    stored = np.arange(2**16, dtype=np.uint16).view(dtype)
    # TensorFlow's threads flush float32 subnormals to zero.
    stored = stored[~((abs(stored.astype(np.float64)) < 2e-38) & (stored != 0))]
    corrections = None if correction is None else np.full(stored.shape, correction, np.int8)
    result, *_ = subtract_gradient(stored, corrections, tf.zeros(stored.shape))
    np.testing.assert_array_equal(result.astype(np.float32), stored.astype(np.float32))


@pytest.mark.parametrize("bits", [24, 16])
def test_result_is_within_one_spacing_of_the_exact_value(dtype, bits):
    rng = np.random.default_rng(0)
    exact = np.float32(rng.normal(size=5001) * 2.0 ** rng.integers(-28, 12, 5001))
    zeros = np.zeros(exact.shape, dtype)
    results = subtract_gradient(zeros, create_corrections(exact.shape, bits), tf.constant(-exact))
    info = ml_dtypes.finfo(dtype)
    exponents = np.maximum(np.floor(np.log2(abs(exact))), info.minexp)
    spacing = 2.0 ** (exponents - info.nmant - (bits - 16))
    assert (abs(decode_weight(*results) - exact) < spacing).all()


@pytest.mark.parametrize("bits", [24, 16])
@pytest.mark.parametrize("start", [1.5, -1.0, 2.0**-20])
def test_updates_below_the_spacing_accumulate_without_bias(dtype, bits, start):
    spacing = float(np.spacing(dtype(abs(start)))) / 2 ** (bits - 16)
    state = [np.full(4096, start, dtype), create_corrections(4096, bits)]
    for step_count in range(40):
        gradient = tf.fill([4096], np.float32(spacing / 8))
        state = [*subtract_gradient(*state, gradient, step_count), None][:2]
    movement = (start - decode_weight(*state)) / spacing
    assert movement.mean() == pytest.approx(5, abs=0.1)
    # Independent steps give a binomial variance.
    assert movement.var() == pytest.approx(40 / 8 * 7 / 8, rel=0.4)


@pytest.mark.parametrize("bits", [24, 16])
@pytest.mark.parametrize("width", [5, 32, 300])
def test_lazy_update_rounds_as_a_dense_one(dtype, bits, width):
    rng = np.random.default_rng(0)
    stored = rng.normal(size=(600, width)).astype(dtype)
    rows = np.flatnonzero(rng.random(600) < 0.5)
    dense = np.zeros(stored.shape, np.float32)
    dense[rows] = rng.normal(size=(len(rows), width))
    sparse = step.SummedRows(tf.constant(dense[rows]), tf.constant(rows))
    corrections = create_corrections(stored.shape, bits)
    assert_bitwise_equal(
        subtract_gradient(stored, corrections, sparse),
        subtract_gradient(stored, corrections, tf.constant(dense)),
    )


@pytest.mark.parametrize("bits", [24, 16])
def test_every_simd_target_and_cuda_agree(dtype, bits):
    rng = np.random.default_rng(0)
    scales = 2.0 ** rng.integers(-28, 12, 9003)
    stored = (rng.normal(size=9003) * scales).astype(dtype)
    stored[:2] = 0
    corrections = rng.integers(-128, 128, 9003, np.int8) if bits == 24 else None
    gradient = tf.constant(rng.normal(size=9003) * scales, tf.float32)
    with cuda_emulator.run_on_emulator():
        expected = subtract_gradient(stored, corrections, gradient, 7)
    for target in simd.get_targets():
        with simd.force_target(target):
            assert_bitwise_equal(subtract_gradient(stored, corrections, gradient, 7), expected)


@pytest.mark.parametrize("bits", [24, 16])
def test_kernel_compiles_with_nvrtc(dtype, bits, tmp_path):
    def run_step():
        subtract_gradient(np.ones(3, dtype), create_corrections(3, bits), tf.ones(3))

    images = compile_images(run_step, 90, tmp_path)
    assert any(image.startswith(b"\x7fELF") and b"RunChunks" in image for image in images)
