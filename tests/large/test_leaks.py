"""Memory usage does not grow over long runs."""

import ctypes
import gc
import sys

import pytest
import tensorflow as tf

import tf_ops
from tests.support.training import (
    compile_for_mode,
    create_gradients,
    create_optimizer,
    create_variables,
    record_kernels,
)

# The smallest malloc block is 32 bytes, so one leaked block per step exceeds this bound.
MAX_BYTES_PER_STEP = 8
libc = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks free top".split()  # noqa: SIM905
    )


libc.mallinfo2.restype = MallocInfo


def get_allocated_bytes():
    """Unlike the resident set size, this count includes leaks into previously freed pages."""
    gc.collect()
    info = libc.mallinfo2()
    return info.uordblks + info.hblkhd + 16 * sys.getallocatedblocks()


def measure_growth_per_step(run_step, step_count):
    for _ in range(1000):
        run_step()
    before = get_allocated_bytes()
    for _ in range(step_count):
        run_step()
    growth = (get_allocated_bytes() - before) / step_count
    print(f"{growth:.2f} bytes per step")
    return growth


@pytest.mark.parametrize(
    "leak", [lambda: libc.malloc(1), lambda leaked=[]: leaked.append(object())]
)
def test_smallest_leak_is_detected(leak):
    assert measure_growth_per_step(leak, 10_000) > MAX_BYTES_PER_STEP


@pytest.mark.parametrize(
    ("mode", "step_count"), [("graph", 100_000), ("xla", 100_000), ("eager", 10_000)]
)
def test_steps_do_not_leak(mode, step_count):
    weights = create_variables([(9, 5), (300,), (20, 4)], ["float32", "float16", "float32"])
    (grads,) = create_gradients(weights, 1)
    rows, indices = tf.ones([3, 4]), tf.constant([7, 2, 7])
    optimizer = create_optimizer("adamw", global_clipnorm=1.0, use_ema=True, lazy=True)

    def run_step():
        clipped, _ = tf_ops.clip_by_global_norm(grads[:2], 2.0)
        first = tf_ops.clip_by_value(tf_ops.clip_by_norm(clipped[0], 0.5, [0]), -0.1, 0.1)
        optimizer.apply([first, clipped[1], tf.IndexedSlices(rows, indices)], weights)

    run_step = compile_for_mode(mode, run_step)
    with record_kernels() as kernel_names:
        run_step()
    assert {"Apply", "Measure", "SumRowsN", "ClipByGlobalNorm", "ClipByValue"} <= set(kernel_names)
    assert measure_growth_per_step(run_step, step_count) < MAX_BYTES_PER_STEP
    assert optimizer.iterations.numpy() > step_count


def test_rejected_steps_leak_no_more_than_tensorflow():
    """TensorFlow itself leaks memory whenever an eager op raises an error."""
    weight, gradient, mismatched_gradient = tf.Variable(tf.ones([3])), tf.ones([3]), tf.ones([4])

    def measure_growth(op, *arguments, **keyword_arguments):
        def run_step():
            with pytest.raises(tf.errors.InvalidArgumentError):
                op(*arguments, **keyword_arguments)

        return measure_growth_per_step(run_step, 10_000)

    fused_growth = measure_growth(
        tf_ops.apply_gradient_descent, [weight, weight], 1.0, [gradient, gradient]
    )
    stock_op = tf.raw_ops.ResourceApplyGradientDescent
    assert (
        fused_growth
        < measure_growth(stock_op, var=weight.handle, alpha=1.0, delta=mismatched_gradient)
        + MAX_BYTES_PER_STEP
    )
