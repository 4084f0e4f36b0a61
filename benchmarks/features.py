"""Each option through each interface, on a small and a large model that nothing was tuned to."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras

from benchmarks import fit
from benchmarks._optimizer_steps import (
    ADAM,
    OptimizerConfig,
    Step,
    create_keras_step,
    create_random_variables,
)
from benchmarks._report import Row, format_speedup
from benchmarks._timing import measure_medians

_DEPTHS_AND_WIDTHS = (3, 24), (5, 700)


class _Case(NamedTuple):
    config: OptimizerConfig
    dtype: str = "float32"
    own_arguments: Mapping[str, object] = {}  # Those that stock Keras lacks.
    gradient_scale: float = 1.0


_CASES = {
    "`Adam`": _Case(ADAM),
    "`clipnorm`": _Case(OptimizerConfig("Adam", {"clipnorm": 0.1})),
    "`amsgrad`": _Case(OptimizerConfig("Adam", {"amsgrad": True})),
    "accumulation": _Case(OptimizerConfig("Adam", {"gradient_accumulation_steps": 2})),
    "`use_ema`": _Case(OptimizerConfig("Adam", {"use_ema": True})),
    "int8 state": _Case(ADAM, own_arguments={"state_dtype": "int8"}),
    **{f"{dtype} weights": _Case(ADAM, dtype) for dtype in ("float64", "float16", "bfloat16")},
    **{
        f"bfloat16 weights, {bits}-bit masters": _Case(
            ADAM, "bfloat16", {"master_weight_bits": bits}
        )
        for bits in (24, 16)
    },
    # Their squares, and so the second moments, are denormal.
    "gradients of 1e-20": _Case(ADAM, gradient_scale=1e-20),
    "`Adafactor`": _Case(OptimizerConfig("Adafactor")),
    "`ScheduleFreeAdamW`": _Case(OptimizerConfig("ScheduleFreeAdamW")),
    "`Muon`": _Case(OptimizerConfig("Muon"), own_arguments={"matrix_selection": "keras"}),
}


def _create_step(case: _Case, library: str, interface: str, depth: int, width: int) -> Step:
    arguments = case.own_arguments if library == "ours" else {}
    optimizer = case.config.create_optimizer(library, **arguments)
    if interface != "fit":
        shapes = depth * [(width, width), (width,)]
        gradients = create_random_variables(shapes, case.dtype, case.gradient_scale)
        return create_keras_step(optimizer, gradients, interface)
    keras.config.set_dtype_policy(case.dtype)
    task = fit.create_dense_task(depth, width)
    keras.config.set_dtype_policy("float32")
    return fit.create_task_step(task, optimizer, "graph")


def _compare_with_stock(case: _Case, interface: str, size: tuple[int, int]) -> str:
    steps = {x: _create_step(case, x, interface, *size) for x in ("stock", "ours")}
    return format_speedup(*measure_medians(steps, rounds=5, sample_seconds=0.04).values())


def benchmark_features(_: Sequence[str]) -> Iterator[Row]:
    """Each option against stock in the same interface, on 3 layers of 24 and on 5 layers of 700"""
    for name, case in _CASES.items():
        cells = {
            interface: ", ".join(
                _compare_with_stock(case, interface, x) for x in _DEPTHS_AND_WIDTHS
            )
            # `fit` computes its own gradients.
            if interface != "fit" or case.gradient_scale == 1
            else ""
            for interface in ("fit", "graph", "xla", "eager")
        }
        yield {"option": name, **cells}
