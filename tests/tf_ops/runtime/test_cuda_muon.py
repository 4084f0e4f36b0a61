"""Muon's CUDA kernels, on the emulator and in the real NVRTC."""

import re

import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests import cuda_emulator
from tests.support.assertions import assert_close
from tests.support.cuda_cases import create_indexed_slices
from tests.support.precision import use_tensor_float_32
from tests.support.training import (
    apply_gradients,
    create_gradients,
    create_variables,
    read_values,
    snapshot_state,
)
from tests.tf_ops.runtime.test_cuda_compiler import compile_images

# The second matrix of the first batch is not aligned, and has more than one block.
SHAPES = [(9, 31), (9, 31), (5,), (70, 64)]
ACCUMULATION = {"gradient_accumulation_steps": 2, "use_ema": True, "clipvalue": 1.0}


@pytest.fixture(autouse=True)
def run_on_cpu():
    with tf.device("CPU"):
        yield


def run_steps(dtype="float32", mode="eager", **arguments):
    weights = create_variables(SHAPES, dtype)
    optimizer = keras_opt.Muon(0.05, matrix_selection="keras", skip_nonfinite=True, **arguments)
    optimizer.set_weight_options(weights[:1], l2=0.1)
    batches = create_gradients(weights, 4)
    batches[1][2] *= np.inf
    if mode == "eager":
        batches[2][3] = create_indexed_slices(SHAPES[3], np.random.default_rng(0), dtype=dtype)
    apply_gradients(optimizer, weights, batches, mode)
    apply_gradients(optimizer, weights[1:3], [batches[0][1:3]])
    return [*read_values(map(optimizer.master_weight, weights)), *snapshot_state(optimizer, [])]


@pytest.mark.parametrize(
    "arguments", [{"mode": "xla"}, ACCUMULATION, {"dtype": "bfloat16", "state_dtype": "int8"}]
)
def test_emulated_step_matches_cpu(arguments):
    with use_tensor_float_32(False), cuda_emulator.run_on_emulator():
        actual = run_steps(**arguments)
    assert_close(actual, run_steps(**arguments), 1e-4)


def test_kernels_compile_to_cubin(tmp_path):
    weights = create_variables([(4, 4), (4,)])
    batches = create_gradients(weights, 1)
    images = compile_images(
        lambda: apply_gradients(keras_opt.Muon(), weights, batches), 90, tmp_path
    )
    # One image each has the momentum, the final step and AdamW.
    assert sum(x.startswith(b"\x7fELF") and b"RunChunks" in x for x in images) >= 3


def test_float16_products_are_close_to_float32():
    with cuda_emulator.run_on_emulator():
        actual = run_steps(**ACCUMULATION)
    expected = run_steps(**ACCUMULATION)
    assert_close(actual, expected, 1e-3)
    assert not np.array_equal(actual[0], expected[0])


def test_xla_step_is_capturable_with_two_calls_for_each_shape():
    weights = create_variables([(8, 24)] * 20 + [(8, 8)] * 20)
    optimizer = keras_opt.Muon(matrix_selection="keras")
    optimizer.build(weights)
    (gradients,) = create_gradients(weights, 1)
    run_step = tf.function(lambda grads: optimizer.apply(grads), jit_compile=True)
    with cuda_emulator.run_on_emulator():
        run_step(gradients)
    hlo = run_step.experimental_get_compiler_ir(gradients)("hlo")
    # The other two calls are Decide and the norm of the norms.
    assert re.findall(r'custom_call_target="(keras_opt\w*)"', hlo) == ["keras_opt_capturable"] * 6
