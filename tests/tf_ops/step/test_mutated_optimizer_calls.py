"""The calls of the rules with several phases survive mutated operands.

A mutated call runs, or raises and modifies no variable. The sanitizers check its memory accesses.
"""

import collections
from random import Random
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import read_values
from tests.tf_ops.step.test_raw_ops import EXPECTED_ERRORS, mutate_value
from tf_ops._runtime import dispatch

OPTIMIZER_FACTORIES = {
    "muon": lambda: keras_opt.Muon(exclude_embeddings=False, master_weight_bits=24),
    "adafactor": lambda: keras_opt.Adafactor(use_ema=True),
    "rowwise": lambda: keras_opt.Adam(rowwise=True, amsgrad=True, lazy=True),
}


def convert_to_builtin(value):
    if isinstance(value, list | tuple):
        return [convert_to_builtin(x) for x in value]
    if isinstance(value, np.integer):
        return int(value)
    return np.asarray(value) if tf.is_tensor(value) else value


def record_calls(optimizer):
    """Returns the kernel's name and operands for each call that writes variables in one step."""
    shapes = {"embeddings": (9, 20), "kernel": (3, 5, 7), "bias": (7,)}
    weights = [keras.Variable("ones", x, "bfloat16", name=name) for name, x in shapes.items()]
    gradients = [tf.IndexedSlices(tf.ones([2, 20]), tf.constant([1, 8]))]
    gradients += [tf.ones(weight.shape) for weight in weights[1:]]
    optimizer.build(weights)
    with mock.patch.object(dispatch, "run_kernel", wraps=dispatch.run_kernel) as run_kernel:
        optimizer.apply(gradients, weights)
    calls = []
    for call in run_kernel.call_args_list:
        if call.args[0] in ("Apply", "ComputeDirections"):
            kernel, inputs, _, attributes, variables, _ = call.args
            operands = {"variables": variables, **dict(enumerate(inputs)), **attributes}
            calls.append((kernel, {key: convert_to_builtin(x) for key, x in operands.items()}))
    return calls


@pytest.mark.parametrize("name", OPTIMIZER_FACTORIES)
@np.errstate(all="ignore")
def test_mutated_call_runs_or_raises_without_writes(name):
    calls, random = record_calls(OPTIMIZER_FACTORIES[name]()), Random(0)
    outcomes = collections.Counter()
    for _ in range(500):
        kernel, operands = random.choice(calls)
        key = random.choice(list(operands))
        operands = operands | {key: mutate_value(random, operands[key], key)}
        variables = [tf.Variable(x) for x in operands.pop("variables")]
        inputs = [operands.pop(key) for key in list(operands) if isinstance(key, int)]
        before = read_values(variables)
        try:
            handles = [variable.handle for variable in variables]
            dispatch.run_raw_op(
                kernel, handles, *tf.nest.map_structure(tf.constant, inputs), **operands
            )
        except EXPECTED_ERRORS:
            assert_bitwise_equal(read_values(variables), before)
            outcomes["rejected"] += 1
        else:
            outcomes["accepted"] += 1
    assert min(outcomes["accepted"], outcomes["rejected"]) > 50
