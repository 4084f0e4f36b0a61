"""An emulator of the CUDA driver and NVRTC that runs the real kernel source on the host.

It checks the launcher's calls, barriers, shuffles and alignment. It does not model a GPU's speed,
its memory model or its asynchrony.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from tf_ops._build import build_spec, compiler, loader
from tf_ops._runtime import cuda

_SOURCE_DIRECTORY = Path(__file__).parent


@functools.cache
def _get_build_directory():
    """Returns a temporary directory that is removed when the process exits."""
    return tempfile.TemporaryDirectory(prefix="keras-opt-emulator")


def _build_library(name, command, source_names):
    path = Path(_get_build_directory().name, name)
    # Both hardening features reject the longjmp between fiber stacks.
    flags = ["-U_FORTIFY_SOURCE", "-fcf-protection=none", "-std=c++17", "-O1", "-shared", "-fPIC"]
    flags += [f"-I{_SOURCE_DIRECTORY.parents[1] / 'tf_ops/cc'}", f"-Wl,-soname,{name}"]
    sources = [_SOURCE_DIRECTORY / source_name for source_name in source_names]
    subprocess.run([*command, *flags, *sources, "-o", path], check=True)
    return ctypes.CDLL(path)


@functools.cache
def load_library():
    """Builds and loads the shared library that emulates both the driver and NVRTC."""
    directory = _get_build_directory().name
    os.environ["KERAS_OPT_EMULATOR"] = directory
    shutil.copy(_SOURCE_DIRECTORY / "ptx.cuh", directory)
    emulator = _build_library("emulator.so", ["g++"], ["driver.cc", "nvrtc.cc", "threads.cc"])
    emulator.emulator_get_synchronization_count.restype = ctypes.c_int64
    return emulator


@functools.cache
def _load_routing_library():
    """It shares `Call` with the op library, so it must use the same C++ standard library."""
    uses_libcxx = build_spec.uses_libcxx()
    command = [*compiler.get_command(), build_spec.LIBCXX_FLAG] if uses_libcxx else ["g++"]
    return _build_library("routing.so", command, ["routing.cc"])


def get_library_path():
    return os.fspath(load_library()._name)


def get_synchronization_count():
    """Returns how many times the host has waited for the emulated device."""
    return load_library().emulator_get_synchronization_count()


def set_kernel_routing(enabled):
    """Sets whether the kernel calls of a CPU device run on the CUDA back end."""
    exchange_runner = loader.native.keras_opt_exchange_kernel_runner
    _load_routing_library().emulator_set_kernel_routing(exchange_runner, ctypes.c_bool(enabled))


@contextlib.contextmanager
def install_libraries(nvrtc=None, capability=10):
    """Installs the emulator as the driver, and as NVRTC unless `nvrtc` names another library."""
    load_library().emulator_set_capability(capability)
    cuda.set_libraries(get_library_path(), nvrtc or get_library_path())
    try:
        yield
    finally:
        cuda.reset_libraries()


@contextlib.contextmanager
def emulate_all_devices():
    """Runs the ops of every device on the CUDA back end, in TensorFlow and in XLA."""
    set_kernel_routing(True)
    try:
        with mock.patch.object(cuda, "may_be_gpu", lambda _: True):
            yield
    finally:
        set_kernel_routing(False)


@contextlib.contextmanager
def run_on_emulator(**libraries):
    """Runs all ops on the emulator, and asserts that kernels launched with no synchronization."""
    launch_count, synchronization_count = cuda.get_launch_count(), get_synchronization_count()
    with install_libraries(**libraries), emulate_all_devices():
        yield
    assert cuda.get_launch_count() > launch_count
    assert get_synchronization_count() == synchronization_count
