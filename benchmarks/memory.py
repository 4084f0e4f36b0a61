"""The peak memory and the step time of each storage format."""

import multiprocessing
import resource
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import keras

from benchmarks import _workloads, fit
from benchmarks._optimizer_steps import RECIPE, create_keras_step, create_random_variables
from benchmarks._report import Row, format_milliseconds, format_speedup
from benchmarks._timing import measure_medians

_MODEL = "8 layers of 2048"


class StorageConfig(NamedTuple):
    dtype: str  # Of the weights.
    arguments: Mapping[str, object] = {}


STORAGE_CONFIGS = {
    "float32": StorageConfig("float32"),
    **{f"{x} state": StorageConfig("float32", {"state_dtype": x}) for x in ("bfloat16", "int8")},
    **{
        f"{size} bytes": StorageConfig(
            "bfloat16", {"state_dtype": "int8", "master_weight_bits": bits}
        )
        for size, bits in ((10, 32), (7, 24), (6, 16))
    },
}


def benchmark_state(workloads: Sequence[str]) -> Iterator[Row]:
    """The recipe's step in each storage format, against float32 (graph)"""
    for workload in workloads:
        shapes = _workloads.get_shapes(workload)
        gradients = {x: create_random_variables(shapes, x) for x in ("float32", "bfloat16")}
        timings = measure_medians(
            {
                label: create_keras_step(
                    RECIPE.create_optimizer("ours", **arguments), gradients[dtype], "graph"
                )
                for label, (dtype, arguments) in STORAGE_CONFIGS.items()
            }
        )
        baseline = timings.pop("float32")
        cells = {label: format_speedup(baseline, seconds) for label, seconds in timings.items()}
        yield {"workload": workload, "float32, ms": format_milliseconds(baseline), **cells}


def _measure_peak_megabytes(model: str, library: str, config: StorageConfig) -> int:
    keras.config.set_dtype_policy(config.dtype)
    optimizer = RECIPE.create_optimizer(library, **config.arguments)
    step = fit.create_task_step(fit.TASKS[model](), optimizer, "graph")
    for _ in range(5):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def benchmark_memory(_: Sequence[str]) -> Iterator[Row]:
    """Peak resident memory of a process that runs 5 `fit` steps of the recipe, in MB"""
    columns = {"stock": ("stock", STORAGE_CONFIGS["float32"])}
    columns |= {label: ("ours", config) for label, config in STORAGE_CONFIGS.items()}
    # A forked child would start from this process's peak.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        cells = {
            label: pool.submit(_measure_peak_megabytes, _MODEL, *column).result()
            for label, column in columns.items()
        }
    yield {"model": _MODEL, **cells}
