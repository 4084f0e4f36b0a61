"""The raw ops around Muon's matrix products, with valid and with invalid operands."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.assertions import assert_bitwise_equal
from tests.support.training import read_values
from tf_ops import step
from tf_ops._build.loader import raw_ops

GRADIENT = int(step.Flag.HAS_GRADIENT)
MUON_ARGUMENTS = dict.fromkeys(step.MUON.arguments, 0.5)


def create_operands(variables, **changes):
    return {
        "variables": [variable.handle for variable in variables],
        "options": np.float64([[0, 0, 1]]),
        "clip_factors": np.zeros(0),
        "rows": [],
        "flags": [GRADIENT] * 2,
        "positions": [0, 0],
        "decays": [1, 1],
        "names": "a\nb",
        "measure": False,
        "slices": [],
        **changes,
    }


def create_direction_operands(variables, action=step.Action.UPDATE):
    """Returns a call on two weights of three elements, each followed by its momentum."""
    return create_operands(
        variables,
        rule="Muon",
        slots=1,
        scalars=step.Scalars(action, learning_rate=1.0).pack(step.MUON, MUON_ARGUMENTS),
        gradients=[tf.fill([3], 2.0), tf.fill([3], 4.0)],
    )


@pytest.fixture
def variables():
    return [tf.Variable(tf.ones([3])) for _ in range(4)]


def assert_raises_without_writes(op, operands, variables, message):
    before = read_values(variables)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        op(**operands)
    assert_bitwise_equal(read_values(variables), before)


@pytest.mark.parametrize(
    ("action", "expected_directions", "expected_values"),
    [
        (step.Action.UPDATE, [3.25, 6.25], [1, 2.5, 1, 4.5]),
        (step.Action.ACCUMULATE, [0, 0], [1, 1, 1, 1]),
        (step.Action.SKIP, [0, 0], [1, 1, 1, 1]),
    ],
)
def test_directions_are_stacked(variables, action, expected_directions, expected_values):
    operands = create_direction_operands(variables, action)
    _, directions = raw_ops.keras_opt_compute_directions(**operands, sizes=[2, 3], T=tf.float32)
    assert directions.numpy().tolist() == [[x] * 3 for x in expected_directions]
    assert [x.tolist() for x in read_values(variables)] == [[x] * 3 for x in expected_values]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": [5]}, "`sizes`"),
        ({"sizes": [-2, -3]}, "negative"),
        ({"sizes": [2**40, 2**40]}, "too large"),
        ({"T": tf.float64}, "must be declared"),
        ({"rule": "Sgd", "scalars": np.full(10, 2.0)}, "outputs a direction"),
        ({"gradients": [np.ones(3, np.float32), np.ones(2, np.float32)]}, "has shape"),
    ],
)
def test_invalid_direction_call_raises(variables, changes, message):
    operands = create_direction_operands(variables) | {"sizes": [6], "T": tf.float32} | changes
    assert_raises_without_writes(raw_ops.keras_opt_compute_directions, operands, variables, message)


def test_apply_rejects_rule_that_outputs_direction(variables):
    operands = create_direction_operands(variables)
    assert_raises_without_writes(raw_ops.keras_opt_apply, operands, variables, "ComputeDirections")


def test_apply_takes_slices_of_one_gradient(variables):
    scalars = step.Scalars(learning_rate=1.0).pack(step.SGD, {"momentum": 0, "nesterov": 0})
    stack = tf.constant([0, 1, 2, 3, 4, 5], tf.float16)
    operands = create_operands(
        variables[:2], rule="Sgd", slots=0, scalars=scalars, gradients=[stack]
    )
    for slices in [0, 1, 3, 0, 0, 1, 3, 4], [0, 1, 3, 0], [1, -1], [0, 1, 3, 0, 0, 1, 3, -1]:
        invalid = operands | {"gradient_slices": slices}
        assert_raises_without_writes(raw_ops.keras_opt_apply, invalid, variables, "slice|short")
    raw_ops.keras_opt_apply(**operands, gradient_slices=[0, 1, 3, 0, 0, 1, 3, 3])
    assert [x.tolist() for x in read_values(variables[:2])] == [[1, 0, -1], [-2, -3, -4]]
