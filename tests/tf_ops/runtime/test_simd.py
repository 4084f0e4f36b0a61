"""Conversions that a SIMD target without the instruction emulates."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
import tf_ops
from tf_ops._runtime import simd


@pytest.mark.parametrize("target", simd.get_targets())
def test_every_float16_value_is_converted_exactly(target):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with simd.force_target(target):
        clipped = tf_ops.clip_by_value(tf.constant(values), -np.inf, 1.0)
    np.testing.assert_array_equal(clipped, np.minimum(values, np.float16(1)))


@pytest.mark.parametrize("target", simd.get_targets())
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_nonfinite_float16_gradient_skips_the_step(target, value):
    weight = keras.Variable(np.ones(40), dtype="float16")
    optimizer = keras_opt.SGD(skip_nonfinite=True)
    with simd.force_target(target):
        optimizer.apply([np.float16([1] * 20 + [value] + [1] * 19)], [weight])
    assert optimizer.skipped_steps.numpy() == 1
    np.testing.assert_array_equal(weight.numpy(), 1)
