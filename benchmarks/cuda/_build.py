"""Builds the CUDA kernels' host code with an adapter, and no TensorFlow."""

import ctypes
import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_void_p
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def find_nvrtc() -> str:
    """Returns the path of NVRTC from an installed wheel or the CUDA toolkit, or else its name."""
    search_paths = [(directory, "nvidia/*/lib") for directory in sys.path]
    search_paths.append(("/usr/local/cuda", "lib64"))
    found = (
        x for root, lib in search_paths for x in Path(root).glob(f"{lib}/libnvrtc.so.[0-9][0-9]")
    )
    return str(next(found, "libnvrtc.so"))


def load(adapter: Path, *extra_flags: str) -> ctypes.CDLL:
    cc = Path("tf_ops/cc")
    units = [
        path for name in ("core", "cuda", "kernels") for path in (_ROOT / cc / name).rglob("*.cc")
    ]
    units = [path.relative_to(_ROOT) for path in (adapter, *units)]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [*runpy.run_path(str(_ROOT / cc / "flags.bzl"))["COPTS"], f"-I{cc}", *extra_flags]
    flags += shlex.split(os.environ.get("KERAS_OPT_CXXFLAGS", ""))
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:

        def run_compiler(name: str, *arguments: str | Path) -> str:
            output = f"{directory}/{name}"
            subprocess.run([*compiler, *arguments, "-o", output], cwd=_ROOT, check=True)
            return output

        objects = pool.map(
            lambda i: run_compiler(f"{i}.o", *flags, "-c", units[i]), range(len(units))
        )
        path = run_compiler("bridge.so", "-shared", "-Wl,-z,lazy", *objects, "-ldl")
        # The CPU back end is left out and never called, so its symbols must stay unresolved.
        system = ctypes.CDLL(None)
        system.dlopen.restype, system.dlerror.restype = c_void_p, c_char_p
        if not (handle := system.dlopen(path.encode(), os.RTLD_LAZY)):
            raise OSError(system.dlerror().decode())
        return ctypes.CDLL(path, handle=handle)
