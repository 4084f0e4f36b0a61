"""Slots that have one value for each row or column of their weight."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_opt
from tf_ops import step


def build_adagrad(slot_shape, weight_shape, **arguments):
    rule = step.ADAGRAD.replace_slot_shape("accumulator", slot_shape)

    class ReducedAdagrad(keras_opt.Adagrad):
        SPEC = dataclasses.replace(keras_opt.Adagrad.SPEC, rule=rule)

    optimizer = ReducedAdagrad(initial_accumulator_value=0.25, **arguments)
    optimizer.build([keras.Variable(np.zeros(weight_shape, np.float32))])
    return optimizer


@pytest.mark.parametrize(
    ("slot_shape", "axes"),
    [
        (step.SlotShape.PER_ROW, 2),
        (step.SlotShape.PER_COLUMN, 1),
        (step.SlotShape.PER_TABLE_ROW, (1, 2)),
    ],
)
def test_slot_loads_mean_of_per_element_value(slot_shape, axes):
    optimizer = build_adagrad(slot_shape, (2, 3, 4))
    value = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    optimizer.set_weights([0, 0.1, value])
    np.testing.assert_array_equal(optimizer.variables[2].numpy(), value.mean(axes), strict=True)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_slot_keeps_full_precision(state_dtype):
    optimizer = build_adagrad(step.SlotShape.PER_ROW, (5000, 2), state_dtype=state_dtype)
    expected = np.full(5000, 0.25, np.float32)
    np.testing.assert_array_equal(optimizer.variables[2].numpy(), expected, strict=True)
