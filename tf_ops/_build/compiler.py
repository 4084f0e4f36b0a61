"""Runs the C++ compiler."""

import os
import platform
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from absl import logging

from tf_ops._build import build_spec

# A file that includes TensorFlow's headers takes about 1 GB to compile.
_MAX_JOBS = 8


def log_progress(message: str) -> None:
    # A lower level is hidden by default, and the import would appear to hang. `logging.warning`
    # would also configure the root logger, which is the application's to do.
    logging.get_absl_logger().warning("keras-opt: %s", message)


def get_command() -> list[str]:
    default = "clang++" if build_spec.uses_libcxx() else "c++"
    return build_spec.split_environment_variable("CXX") or [default]


def describe_requirement() -> str:
    """Returns sentences that name the compiler that TensorFlow needs, and how to install it."""
    if build_spec.uses_libcxx():
        return (
            "This TensorFlow is built on libc++, so the kernels need Clang and libc++: run "
            "`apt-get install clang-19 libc++-19-dev libc++abi-19-dev` and set CXX=clang++-19, or "
            "run `dnf install clang libcxx-devel`."
        )
    return (
        "The kernels need g++ or Clang: run `apt-get install g++` or `dnf install gcc-c++`, or set "
        "CXX to the compiler's path."
    )


def _run_compiler(arguments: list[str], directory: Path | None = None) -> str:
    # CPATH is searched before TensorFlow's headers, so another Abseil there would break the ABI.
    environment = {name: value for name, value in os.environ.items() if name != "CPATH"}
    return subprocess.run(
        [*get_command(), *arguments],
        cwd=directory,
        env=environment | {"LC_ALL": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        check=True,
    ).stdout


def get_identity() -> str | None:
    """Returns a line that identifies the compiler, or None if the compiler cannot be run."""
    try:
        version = _run_compiler(["--version"]).partition("\n")[0]
    except OSError, subprocess.CalledProcessError:
        return None
    return f"{shlex.join(get_command())}: {version}, {' '.join(platform.libc_ver())}"


def _estimate_compile_cost(source: bytes) -> tuple[bool, bool, int]:
    """Returns a sort key that increases with the time that `source` takes to compile.

    Highway compiles a file once for each SIMD target. Framework headers are the next largest cost.
    """
    has_framework_headers = bool(re.search(rb'#include "(tensorflow|tf|xla)/', source))
    return b"foreach_target.h" in source, has_framework_headers, len(source)


def build_library(spec: build_spec.BuildSpec, directory: Path) -> Path:
    """Builds the library in the empty `directory`, and returns its path."""
    # Compile the bytes that were hashed, so that a concurrent edit cannot affect this library.
    for name, data in spec.sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    (directory / "tensorflow").symlink_to(build_spec.TENSORFLOW_DIRECTORY)
    translation_units = [name for name in spec.sources if name.endswith(".cc")]
    flags = [*spec.compile_flags, *spec.user_flags]
    pool = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_JOBS))
    try:
        jobs = {
            pool.submit(_run_compiler, [*flags, "-c", name, "-o", f"{name}.o"], directory): name
            for name in sorted(
                translation_units,
                key=lambda name: _estimate_compile_cost(spec.sources[name]),
                reverse=True,
            )
        }
        for count, job in enumerate(as_completed(jobs), 1):
            log_progress(f"[{count}/{len(jobs)}] {jobs[job]}\n{job.result()}".rstrip())
        # Reading TensorFlow's real libraries would take the linker as long as a large file takes
        # to compile. It needs only their sonames: Python loads them before this library.
        for name in build_spec.TENSORFLOW_LIBRARIES:
            _run_compiler(
                ["-shared", f"-Wl,-soname,{name}", "-xc++", os.devnull, "-o", name], directory
            )
        objects = [f"{name}.o" for name in translation_units]
        _run_compiler([*objects, *spec.link_flags, *spec.user_flags, "-o", "library.so"], directory)
    except subprocess.CalledProcessError as error:
        raise ImportError(
            f"keras-opt could not compile its kernels.\n\n$ {shlex.join(error.cmd)}\n"
            f"{error.output}\n{describe_requirement()} KERAS_OPT_CXXFLAGS adds flags."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return directory / "library.so"
