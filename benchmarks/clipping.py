"""Times the clipping functions beside TensorFlow's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import tensorflow as tf

import tf_ops
from benchmarks import _workloads
from benchmarks._report import Row
from benchmarks._timing import measure_medians

_SHAPES = [(8, 16), (1024, 1024), (1_000_000, 3)]
_MIDDLE_AXIS_SHAPES = [(32768, 4, 8), (100_000, 3, 3), (64, 128, 128)]

type Tensors = list[tf.Tensor]


class Case(NamedTuple):
    shapes: Sequence[tuple[int, ...]]
    run: Callable[[ModuleType, Tensors], object]  # Takes `tf` or `tf_ops`, and the inputs.


def _run_global_norm(module: ModuleType, inputs: Tensors) -> tf.Tensor:
    return (tf.linalg if module is tf else module).global_norm(inputs)


def _run_clip_by_global_norm(clip_norm: float, module: ModuleType, inputs: Tensors) -> object:
    return module.clip_by_global_norm(inputs, clip_norm)


def _run_clip_by_norm(axes: list[int] | None, module: ModuleType, inputs: Tensors) -> tf.Tensor:
    return module.clip_by_norm(inputs[0], 1.0, axes)


def _run_clip_by_value(module: ModuleType, inputs: Tensors) -> tf.Tensor:
    return module.clip_by_value(inputs[0], -1.0, 1.0)


def _run_clip_by_row_bounds(module: ModuleType, inputs: Tensors) -> tf.Tensor:
    return module.clip_by_value(inputs[0], -10.0, inputs[1])


def _run_with_backward(
    forward: Callable[..., tf.Tensor], module: ModuleType, inputs: Tensors
) -> Tensors:
    x, *_, grad = inputs
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = forward(module, inputs)
    return [y, tape.gradient(y, x, grad)]


def _list_passes(
    forward: Callable[..., tf.Tensor], shape: tuple[int, ...], *argument_shapes: tuple[int, ...]
) -> list[Case]:
    """Returns the forward pass alone, and with the backward pass."""
    shapes = [shape, *argument_shapes]
    both = functools.partial(_run_with_backward, forward)
    return [Case(shapes, forward), Case([*shapes, shape], both)]


def _generate_cases() -> Iterator[tuple[str, str, list[Case]]]:
    """Yields the name of a function, the name of its input, and the cases of one row."""
    for workload in "mobilenet_v2", "resnet50":
        shapes = _workloads.get_shapes(workload)
        yield "global_norm", workload, [Case(shapes, _run_global_norm)]
        for label, clip_norm in ("clipped", 1.0), ("not clipped", 1e9):
            run = functools.partial(_run_clip_by_global_norm, clip_norm)
            yield f"clip_by_global_norm, {label}", workload, [Case(shapes, run)]
    functions: dict[str, tuple[Callable[..., tf.Tensor], Sequence[tuple[int, ...]]]] = {
        "clip_by_norm, whole": (functools.partial(_run_clip_by_norm, None), _SHAPES),
        "clip_by_norm, last axis": (functools.partial(_run_clip_by_norm, [-1]), _SHAPES[1:]),
        "clip_by_norm, first axis": (functools.partial(_run_clip_by_norm, [0]), _SHAPES[1:]),
        "clip_by_norm, middle axis": (
            functools.partial(_run_clip_by_norm, [1]),
            _MIDDLE_AXIS_SHAPES,
        ),
        "clip_by_value": (_run_clip_by_value, _SHAPES[:2]),
    }
    for name, (forward, input_shapes) in functions.items():
        for shape in input_shapes:
            yield name, " x ".join(map(str, shape)), _list_passes(forward, shape)
    row_count, width = _SHAPES[-1]
    passes = _list_passes(_run_clip_by_row_bounds, _SHAPES[-1], (row_count, 1))
    yield "clip_by_value, bound per row", f"{row_count} x {width}", passes


def _create_timed_function(
    run: Callable[[Tensors], object], mode: str, inputs: Tensors
) -> Callable[[], object]:
    if mode == "eager":
        return lambda: run(inputs)
    # Captured tensors could be folded as constants, and arguments cost five times as much to pass.
    variables = [tf.Variable(x) for x in inputs]
    return tf.function(
        lambda: run([tf.convert_to_tensor(variable) for variable in variables]),
        autograph=False,
        jit_compile=mode == "xla",
    )


def _compare_with_tensorflow(case: Case, mode: str) -> str:
    inputs = [tf.random.stateless_normal(shape, [i, 0]) for i, shape in enumerate(case.shapes)]
    functions = {
        module.__name__: _create_timed_function(functools.partial(case.run, module), mode, inputs)
        for module in (tf, tf_ops)
    }
    stock, ours = measure_medians(functions, rounds=5, sample_seconds=0.04).values()
    return f"{stock / ours:.1f}x"


def benchmark_clipping(_: Sequence[str]) -> Iterator[Row]:
    """The clipping ops against TensorFlow's. A pair is forward, and forward with backward"""
    for name, input_name, cases in _generate_cases():
        cells = {
            mode: ", ".join(_compare_with_tensorflow(case, mode) for case in cases)
            for mode in ("graph", "xla", "eager")
        }
        yield {"function": name, "input": input_name, **cells}
