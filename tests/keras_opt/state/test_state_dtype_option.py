"""`state_dtype` for chosen weights, through `set_weight_options`."""

import json

import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import apply_gradients, create_gradients, create_variables

SHAPES = [(64, 64)] * 3


def create_mixed_optimizer():
    optimizer = keras_opt.Adam(state_dtype="int8")
    optimizer.set_weight_options(var_names=["w0", "w1"], state_dtype=tf.bfloat16)
    optimizer.set_weight_options(var_names="w0", state_dtype=np.float32)
    return optimizer


def train_weights(optimizer, mode="eager"):
    weights = create_variables(SHAPES)
    return apply_gradients(optimizer, weights, create_gradients(weights, 3), mode)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_each_weight_matches_an_optimizer_with_its_state_dtype(mode):
    expected = [
        train_weights(keras_opt.Adam(state_dtype=dtype))[index]
        for index, dtype in enumerate([None, "bfloat16", "int8"])
    ]
    assert_bitwise_equal(train_weights(create_mixed_optimizer(), mode), expected)


def test_option_is_saved_in_the_config():
    config = json.loads(json.dumps(create_mixed_optimizer().get_config()))
    optimizer = keras_opt.Adam.from_config(config)
    optimizer.build(create_variables(SHAPES))
    dtypes = [x.dtype for x in optimizer.variables if x.name.endswith("velocity")]
    assert dtypes == ["float32", "bfloat16", "int8"]


def test_invalid_value_raises():
    with pytest.raises(ValueError, match="`state_dtype` must be"):
        keras_opt.Adam().set_weight_options(state_dtype="float16")


def test_rule_that_needs_full_precision_raises():
    keras_opt.Ftrl().set_weight_options(state_dtype="float32")
    with pytest.raises(ValueError, match=r"`state_dtype` must be None.*Ftrl"):
        keras_opt.Ftrl().set_weight_options(state_dtype="int8")


def test_later_conflicting_assignment_raises_in_build():
    optimizer = keras_opt.RMSprop()
    optimizer.set_weight_options(state_dtype="bfloat16")
    optimizer.centered = True
    with pytest.raises(ValueError, match=r"`state_dtype`.*centered"):
        optimizer.build(create_variables(SHAPES))
