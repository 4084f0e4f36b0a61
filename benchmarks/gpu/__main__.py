"""Runs the GPU tests and benchmarks, and writes the results as JSON.

Usage: python -m benchmarks.gpu [tests] [fit] [step] [muon]. By default, all four.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from absl import app, flags

from benchmarks import _workloads
from benchmarks.gpu.coordinator import Comparison, Result, run_comparisons

_OUTPUT = flags.DEFINE_string("output", "gpu_results.json", "The file that receives the results.")
_JOBS = flags.DEFINE_integer(
    "jobs", os.process_cpu_count(), "How many processes share the GPU.", lower_bound=1
)
_MODELS = flags.DEFINE_list(
    "models", ["transformer", "resnet50", "mlp", "recommender"], "The models of `fit`."
)
_POLICIES = flags.DEFINE_list(
    "policies", ["float32", "mixed_bfloat16", "mixed_float16"], "The dtype policies of `fit`."
)
_WORKLOADS = flags.DEFINE_list("workloads", list(_workloads.NAMES), "The shapes of `step`.")
_MATRICES = flags.DEFINE_list("matrices", ["4_layers_of_128", "bert_base"], "The shapes of `muon`.")
_TORCH_PYTHON = flags.DEFINE_string(
    "torch_python", None, "A Python interpreter that has PyTorch. Without it, PyTorch is left out."
)
_SMALL = flags.DEFINE_bool("small", False, "Shrinks the models, to try the command on a CPU.")
_TEST_PATHS = "tests/gpu", "tests/tf_ops/runtime/test_cuda_kernels.py::test_gpu_kernels_match_cpu"


def _get_keras_command(**case: object) -> list[str]:
    return [sys.executable, "-m", "benchmarks.gpu.keras_contender", json.dumps(case)]


def _list_fit_comparisons() -> Iterator[Comparison]:
    for policy in _POLICIES.value:
        for model in _MODELS.value:
            case = {"model": model, "policy": policy, "is_small": _SMALL.value}
            commands = {x: _get_keras_command(**case, library=x) for x in ("ours", "stock")}
            if model == "recommender":
                commands["ours, lazy"] = _get_keras_command(**case, library="ours", lazy=True)
            yield Comparison(f"{model}, {policy}", commands)


def _get_step_commands(**case: object) -> dict[str, list[str]]:
    return {
        f"{library}, {mode}": _get_keras_command(**case, library=library, mode=mode)
        for library, mode in (("ours", "xla"), ("ours", "graph"), ("stock", "xla"))
    }


def _list_muon_comparisons() -> Iterator[Comparison]:
    for matrices in _MATRICES.value:
        yield Comparison(f"Muon, {matrices}", _get_step_commands(matrices=matrices))


def _list_step_comparisons() -> Iterator[Comparison]:
    for workload in _WORKLOADS.value:
        commands = _get_step_commands(workload=workload)
        if _TORCH_PYTHON.value:
            shapes = json.dumps(_workloads.get_shapes(workload))
            commands["PyTorch"] = [
                _TORCH_PYTHON.value,
                "-m",
                "benchmarks.gpu.torch_contender",
                shapes,
            ]
        yield Comparison(f"recipe, {workload}", commands)


def _run_tests() -> tuple[dict[str, int], bool]:
    """Returns pytest's counts, and whether it succeeded."""
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        options = ["-q", "--tb=short", f"--numprocesses={_JOBS.value}", f"--junitxml={report.name}"]
        process = subprocess.run([sys.executable, "-m", "pytest", *options, *_TEST_PATHS])
        counts = ElementTree.parse(report.name).getroot()[0].attrib
    names = "tests", "failures", "errors", "skipped"
    return {name: int(counts[name]) for name in names}, process.returncode == 0


def _print_row(name: str, results: dict[str, Result]) -> None:
    print(name)
    for label, result in results.items():
        if "error" in result:
            print(f"  {label:<12} failed: {result['error']}")
        else:
            milliseconds, megabytes = (
                float(result["seconds"]) * 1e3,
                int(result["peak_bytes"]) >> 20,
            )
            print(
                f"  {label:<12} {milliseconds:8.3f} ms {megabytes:6} MiB, first call "
                f"{result['first_call_seconds']:.0f} s",
                flush=True,
            )


def main(arguments: list[str]) -> int:
    suites = {
        "fit": _list_fit_comparisons,
        "step": _list_step_comparisons,
        "muon": _list_muon_comparisons,
    }
    names = arguments[1:] or ["tests", *suites]
    if unknown_names := set(names) - {"tests", *suites}:
        raise app.UsageError(
            f"Expected `tests`, `fit`, `step` or `muon`. Received: {unknown_names}"
        )
    # By default, the first TensorFlow process takes all of the GPU's memory.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    start, is_success = time.perf_counter(), True
    report = subprocess.check_output([sys.executable, "-m", "keras_opt"], text=True)
    print(report, flush=True)
    results: dict[str, object] = {"environment": report.splitlines()}

    def save_result(name: str, value: object) -> None:
        results.update({name: value, "total_seconds": round(time.perf_counter() - start)})
        Path(_OUTPUT.value).write_text(json.dumps(results, indent=1) + "\n")

    if "tests" in names:
        counts, is_success = _run_tests()
        save_result("tests", counts)
    comparisons = [x for name in names if name in suites for x in suites[name]()]
    for name, row in run_comparisons(comparisons, _JOBS.value):
        _print_row(name, row)
        save_result(name, row)
        is_success &= not any("error" in result for result in row.values())
    return 0 if is_success else 1


if __name__ == "__main__":
    app.run(main)
