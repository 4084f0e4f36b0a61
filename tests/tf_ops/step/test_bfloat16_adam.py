"""The CPU's own loop for Adam on bfloat16 weights in 24 or 16 bits, with int8 state."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import apply_gradients, create_gradients, create_variables, read_values
from tf_ops._runtime import simd

pytestmark = pytest.mark.parametrize("bits", [24, 16])
# Whole strips, a partial strip, a partial block, and a second chunk of only a partial block.
SHAPES = [(4096,), (4096 + 512,), (5001,), (65_536 + 9,)]


@pytest.fixture(autouse=True)
def run_on_cpu():
    with tf.device("CPU"):
        yield


def train_weights(bits, gradient_dtype, corrupt=None, **arguments):
    """A float32 `gradient_dtype` selects the general loop, for the same values."""
    weights = create_variables(SHAPES, "bfloat16")
    batches = [read_values(batch) for batch in create_gradients(weights, 3)]
    if corrupt:
        corrupt(batches[0][0])
    optimizer = keras_opt.Adam(0.01, state_dtype="int8", master_weight_bits=bits, **arguments)
    batches = [[tf.cast(g, gradient_dtype) for g in batch] for batch in batches]
    apply_gradients(optimizer, weights, batches)
    return read_values([*weights, *optimizer.variables, optimizer.grad_norm])


@pytest.mark.parametrize(
    "arguments",
    [{}, {"weight_decay": 0.1, "global_clipnorm": 1.0}, {"clipvalue": 0.5, "nesterov": True}],
)
def test_every_simd_target_matches_the_general_loop(bits, arguments):
    expected = train_weights(bits, "float32", **arguments)
    for target in simd.get_targets():
        with simd.force_target(target):
            assert_bitwise_equal(train_weights(bits, "bfloat16", **arguments), expected)


def test_nan_of_any_payload_spreads_as_in_the_general_loop(bits):
    def insert_nans(gradient):
        payloads = np.uint16([0x7FFF, 0xFFFF, 0x7FBF, 0xFFBF, 0x7FC0])
        gradient[0:1280:256] = payloads.view(ml_dtypes.bfloat16)

    actual, expected = (train_weights(bits, x, insert_nans)[0] for x in ("bfloat16", "float32"))
    assert np.isnan(np.float32(actual)).tolist() == [True] * 1280 + [False] * 2816
    np.testing.assert_array_equal(np.float32(actual), np.float32(expected))
