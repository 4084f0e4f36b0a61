"""The CUDA benchmark, which runs without TensorFlow, and its workloads."""

import subprocess
import sys

import keras

from benchmarks import _workloads
from tests import cuda_emulator
from tests.support.subprocesses import REPOSITORY_ROOT, create_environment


def test_cuda_benchmark_passes_on_emulator_without_tensorflow():
    program = """if True:
        import runpy, sys
        sys.modules["tensorflow"] = sys.modules["keras"] = sys.modules["absl"] = None
        runpy.run_module("benchmarks.cuda", run_name="__main__")"""
    libraries = [
        "--driver",
        cuda_emulator.get_library_path(),
        "--nvrtc",
        cuda_emulator.get_library_path(),
    ]
    timing = ["--workloads", "one_layer", "--torch", "none", "--steps", "1", "--rounds", "1"]
    command = [sys.executable, "-c", program, *libraries, *timing]
    environment = create_environment(KERAS_OPT_CXXFLAGS="-O0")
    output = subprocess.check_output(command, cwd=REPOSITORY_ROOT, env=environment, text=True)
    assert output.count("passed") >= 18
    assert "of a copy's" in output


def test_resnet50_workload_matches_keras_shapes():
    with keras.StatelessScope(initialize_variables=False):
        weights = keras.applications.ResNet50(weights=None).trainable_weights
    assert sorted(_workloads.get_shapes("resnet50")) == sorted(tuple(w.shape) for w in weights)
