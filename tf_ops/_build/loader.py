"""Loads the first compatible library: the wheel's, a cached one, or a newly compiled one."""

import ctypes
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from tf_ops._build import build_spec, cache, compiler


def _find_candidates() -> Iterator[Path]:
    """Yields libraries that were built from these sources for the installed TensorFlow build."""
    spec = build_spec.BuildSpec()
    # The prebuilt library may have any extra flags, unless the user has set KERAS_OPT_CXXFLAGS.
    prebuilt_stem = spec.get_stem(compiler=None, any_flags=not spec.user_flags)
    yield from build_spec.find_intact_libraries(build_spec.PREBUILT_DIRECTORY, prebuilt_stem)

    # Without a compiler, as in an image built ahead of time, any compiler's library matches.
    compiler_identity = compiler.get_identity()
    stem = spec.get_stem(compiler_identity)
    if cached := cache.find_libraries(stem):
        yield from cached
    elif compiler_identity is None:
        raise ImportError(
            f"keras-opt has no kernels for this build of TensorFlow {tf.version.VERSION}, in its "
            f"package or in {cache.get_cache_directory()}, and cannot run the C++ compiler "
            f"`{shlex.join(compiler.get_command())}` to build them. "
            + compiler.describe_requirement()
        )
    else:
        compiler.log_progress(
            f"compiling the kernels for TensorFlow {tf.version.VERSION} into "
            f"{cache.get_cache_directory()}. This takes about two minutes, once."
        )
        yield cache.add_library(stem, lambda directory: compiler.build_library(spec, directory))


def _load_library() -> tuple[Path, ModuleType]:
    if sys.platform != "linux":
        raise ImportError(f"keras-opt runs on Linux only (WSL 2 included), not on {sys.platform}.")
    for candidate in _find_candidates():
        try:
            return candidate, tf.load_op_library(str(candidate))
        except tf.errors.NotFoundError as error:
            # For example, the wheel may need a newer glibc. No code of the library has run yet.
            load_error = error.message
            compiler.log_progress(f"skipping a library that does not load here: {load_error}")
    raise ImportError(
        f"keras-opt could not load its kernels: {load_error}\nIf a GLIBC or GLIBCXX version is "
        "missing, set CXX to a compiler for the system that this Python runs on. If the file "
        "system is mounted noexec, set KERAS_OPT_CACHE_DIR to a directory on another one."
    )


library_path, raw_ops = _load_library()
native = ctypes.CDLL(library_path)
