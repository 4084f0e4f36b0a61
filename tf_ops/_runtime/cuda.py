"""Decides on first use whether the CUDA kernels may run on this process's GPUs.

If they may not, an op on a GPU copies its tensors to the host and runs the CPU kernel.
"""

import atexit
import contextlib
import contextvars
import ctypes
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tf_ops._build import cache
from tf_ops._build.loader import native
from tf_ops._runtime.nvrtc import find_nvrtc
from tf_ops._runtime.warn_once import WarnOnce

# Takes device names, and returns a description of the failure, or None if every device passes.
type SelfTest = Callable[[Sequence[str]], str | None]

native.keras_opt_cuda_load_error.restype = ctypes.c_char_p
native.keras_opt_cuda_take_fault.restype = ctypes.c_char_p
native.keras_opt_cuda_launches.restype = ctypes.c_int64
native.keras_opt_cuda_get_workspace_bytes.restype = ctypes.c_int64
native.keras_opt_cuda_get_workspace_bytes.argtypes = [ctypes.c_int64] * 2
native.keras_opt_cuda_get_factor_workspace_bytes.restype = ctypes.c_int64
native.keras_opt_cuda_get_factor_workspace_bytes.argtypes = [ctypes.c_int64] * 4


@dataclasses.dataclass
class _Availability:
    """The cached result of the checks on the current CUDA libraries."""

    is_known: bool = False
    unavailable_reason: str | None = None


_availability = _Availability()
_fallback_warning = WarnOnce()
_self_tests: list[SelfTest] = []
# The ops of a self-test must not start the checks again.
_is_in_self_test = contextvars.ContextVar("is_in_self_test", default=False)


def register_self_test(self_test: SelfTest) -> SelfTest:
    """Registers a test that the GPUs must pass on first use. It may call any op of this package."""
    _self_tests.append(self_test)
    return self_test


def _is_disabled_by_environment() -> bool:
    return os.environ.get("KERAS_OPT_CUDA") == "0"


def set_libraries(driver_path: str, nvrtc_path: str) -> None:
    """Selects the CUDA driver and NVRTC, without loading them, and discards earlier checks."""
    native.keras_opt_cuda_use(os.fsencode(driver_path), os.fsencode(nvrtc_path))
    if _is_disabled_by_environment():
        native.keras_opt_cuda_disable()
    _availability.is_known = False
    _fallback_warning.reset()


def reset_libraries() -> None:
    """Selects the system's CUDA driver, and the NVRTC for TensorFlow's CUDA version."""
    set_libraries("libcuda.so.1", find_nvrtc())


def get_launch_count() -> int:
    """Returns the number of CUDA kernels that this process has launched."""
    return native.keras_opt_cuda_launches()


def get_workspace_bytes(entry_count: int, element_count: int) -> int:
    """Returns a bound on the scratch memory of a step kernel's call on dense gradients."""
    return native.keras_opt_cuda_get_workspace_bytes(entry_count, element_count)


def get_factor_workspace_bytes(shape: Sequence[int], element_bytes: int) -> int:
    """Returns a bound on what factored state adds to `get_workspace_bytes`, for one weight."""
    *batch_shape, row_count, column_count = shape
    return native.keras_opt_cuda_get_factor_workspace_bytes(
        math.prod(batch_shape), row_count, column_count, element_bytes
    )


def list_gpus() -> list[str]:
    """Returns the names of this process's logical GPUs.

    `tf.config.list_logical_devices` would create the devices, and include those of other workers.
    """
    physical_gpus = tf.config.get_visible_devices("GPU")
    configurations = map(tf.config.get_logical_device_configuration, physical_gpus)
    gpu_count = sum(len(configuration) if configuration else 1 for configuration in configurations)
    return [f"GPU:{index}" for index in range(gpu_count)]


def may_be_gpu(device: str) -> bool:
    """Returns whether `device` is a GPU, or is unspecified while a GPU is visible."""
    device_type = tf.DeviceSpec.from_string(device).device_type
    return device_type == "GPU" or (device_type is None and bool(list_gpus()))


def _check_libraries() -> str | None:
    """Loads the CUDA libraries without creating a device. Returns the reason if that fails."""
    if _is_disabled_by_environment():
        return "KERAS_OPT_CUDA is 0"
    if not tf.test.is_built_with_cuda():
        return "this TensorFlow was not built for CUDA"
    if error := native.keras_opt_cuda_load_error():
        return (
            f"CUDA did not load ({os.fsdecode(error)}); `pip install 'tensorflow[and-cuda]'` "
            "installs NVRTC"
        )
    # Without a usable cache directory, each process compiles the CUDA kernels that it needs.
    with contextlib.suppress(OSError, ImportError):
        native.keras_opt_cuda_set_cache_directory(os.fsencode(cache.create_cache_directory()))
    return None


def _run_self_tests(devices: Sequence[str]) -> str | None:
    def run_in_worker() -> str | None:
        _is_in_self_test.set(True)
        return next(filter(None, (self_test(devices) for self_test in _self_tests)), None)

    # A new thread is outside any trace, tape, strategy or device scope that the caller is in.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_in_worker).result()


def get_unavailable_reason() -> str | None:
    """Returns why the CUDA kernels are not used, or None if they are or if there is no GPU.

    The self-test runs eager ops, which create TensorFlow's devices, and the `ConfigProto` of a
    later `Session` would then have no effect. So while a `tf.compat.v1` graph is being built, only
    the libraries are checked, and the self-test is postponed until a call outside such a graph.
    """
    if _availability.is_known:
        return _availability.unavailable_reason
    if _is_in_self_test.get():
        return None
    devices = list_gpus()
    reason = _check_libraries() if devices else None
    if devices and reason is None:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return None
        reason = _run_self_tests(devices)
    if reason is not None:
        native.keras_opt_cuda_disable()
    _availability.unavailable_reason = reason
    _availability.is_known = True
    return reason


def ensure_checked() -> None:
    """Runs the checks on first use, and warns once if they fail. Call it before any op."""
    if reason := get_unavailable_reason():
        _fallback_warning.warn(
            "keras-opt's ops copy the tensors of a GPU to the CPU and back, which is slow, because "
            f"{reason}."
        )


@atexit.register
def report_deferred_errors() -> None:
    """Warns about each invalid input to a GPU kernel that no later call has raised as an error."""
    while message := native.keras_opt_cuda_take_fault():
        warnings.warn(message.decode(errors="replace"), stacklevel=2)


reset_libraries()
