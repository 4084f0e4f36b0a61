"""Runs benchmark suites: `python -m benchmarks [SUITE ...]`. By default, `runs adam recipe`."""

import os
from pathlib import Path

import keras
import tensorflow as tf
from absl import app, flags

from benchmarks import (
    _report,
    _workloads,
    accuracy,
    clipping,
    features,
    fit,
    graph_jobs,
    memory,
    muon,
    runs,
    steps,
    tables,
)
from benchmarks._optimizer_steps import (
    HAS_TORCH,
    RECIPE,
    create_keras_step,
    create_random_variables,
)
from tf_ops._runtime import simd

_SUITES = {
    suite.__name__.removeprefix("benchmark_"): suite
    for suite in (
        runs.benchmark_runs,
        fit.benchmark_fit,
        fit.benchmark_depths,
        fit.benchmark_embeddings,
        steps.benchmark_adam,
        steps.benchmark_recipe,
        steps.benchmark_family,
        steps.benchmark_others,
        steps.benchmark_scaling,
        steps.benchmark_sparse,
        steps.benchmark_raw_ops,
        steps.benchmark_unrolled,
        muon.benchmark_muon,
        features.benchmark_features,
        tables.benchmark_tables,
        tables.benchmark_recommender,
        tables.benchmark_rowwise,
        memory.benchmark_memory,
        memory.benchmark_state,
        accuracy.benchmark_accuracy,
        graph_jobs.benchmark_tf_keras,
        graph_jobs.benchmark_tf_keras_images,
        graph_jobs.benchmark_sessions,
        clipping.benchmark_clipping,
    )
}


def main(arguments: list[str]) -> None:
    names = arguments[1:] or ["runs", "adam", "recipe"]
    workloads, known = flags.FLAGS.workloads, _workloads.NAMES + _workloads.OTHER_NAMES
    if unknown := {*names} - {*_SUITES} | {*workloads} - {*known}:
        raise app.UsageError(f"{unknown} is not among {[*_SUITES]} or {known}.")
    environment = (
        f"TensorFlow {tf.__version__}, Keras {keras.__version__}, {os.process_cpu_count()} cores, "
        f"{next(iter(simd.get_targets()))}, "
        f"memory bandwidth {steps.measure_bandwidth() / 1e9:.0f} GB/s."
    )
    print(environment)
    if not HAS_TORCH:
        print('PyTorch is not installed. `pip install ".[benchmarks]"` adds it.')
    # Each timed step is a separate tf.function, so the retracing warning does not apply.
    tf.get_logger().setLevel("ERROR")
    # Warm up the graph optimizer and XLA, so that no first-call time includes their start-up.
    for library in "stock", "ours":
        for mode in "graph", "xla":
            create_keras_step(
                RECIPE.create_optimizer(library), create_random_variables([(2,)]), mode
            )()
    for name in names:
        path = Path(flags.FLAGS.output_directory, f"{name}.json")
        rows = _report.save_rows(_SUITES[name](workloads), path, environment)
        _report.print_table(_SUITES[name].__doc__ or name, rows)


if __name__ == "__main__":
    flags.DEFINE_list("workloads", list(_workloads.NAMES), "The shapes that step suites run on.")
    flags.DEFINE_string("output_directory", "benchmark_results", "Receives SUITE.json.")
    app.run(main)
