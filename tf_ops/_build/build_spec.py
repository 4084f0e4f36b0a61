"""The inputs of the library's build, and the file names that identify them.

A library is named INPUTS-FLAGS-COMPILER-CONTENTS.so, where each part is a hash. The name alone
shows whether a file is safe to load, without loading it and without a compiler.

This module imports nothing from its package, so that it can run as a script to name a library
that Bazel built.
"""

import hashlib
import os
import platform
import runpy
import shlex
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

PACKAGE_DIRECTORY = Path(__file__).parents[1]
PREBUILT_DIRECTORY = PACKAGE_DIRECTORY / "prebuilt"
TENSORFLOW_DIRECTORY = Path(tf.sysconfig.get_lib())
# `tensorflow` defines XLA's FFI in the first library, and `tensorflow-cpu` in the second.
TENSORFLOW_LIBRARIES = ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2")
LIBCXX_FLAG = "-stdlib=libc++"


def _compute_hash(value: object) -> str:
    data = value if isinstance(value, bytes) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def _get_tensorflow_fingerprint() -> list[object]:
    """Identifies the installed build. `tensorflow-cpu` and `tensorflow` share version numbers."""
    build: list[object] = [platform.machine(), tf.version.VERSION, tf.version.GIT_VERSION]
    for name in TENSORFLOW_LIBRARIES:
        # The libraries have no build ID and are too large to hash on every import, but each starts
        # with a table of its symbols and their addresses.
        with (TENSORFLOW_DIRECTORY / name).open("rb") as library:
            build += [_compute_hash(library.read(1 << 20)), library.seek(0, os.SEEK_END)]
    return build


def get_abi_flags() -> list[str]:
    """Returns TensorFlow's C++ standard, standard library and definitions, as compiler flags."""
    return [flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")]


def uses_libcxx() -> bool:
    """Returns whether TensorFlow was built on libc++, which only Clang can compile against."""
    return LIBCXX_FLAG in get_abi_flags()


def find_include_directories() -> list[str]:
    """Returns the directories of the headers in use, relative to `TENSORFLOW_DIRECTORY`.

    The names of the directories in `external` differ between releases.
    """
    external = TENSORFLOW_DIRECTORY / "include/external"
    directories = [
        *(path.parent for name in ("hwy", "ml_dtypes") for path in external.glob(f"*/{name}")),
        *external.glob("*/third_party/utf8_range"),
    ]
    return ["include", *sorted(str(path.relative_to(TENSORFLOW_DIRECTORY)) for path in directories)]


def split_environment_variable(variable: str) -> list[str]:
    """Returns the value of the environment variable `variable`, split as a shell would split it."""
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise ImportError(f"keras-opt cannot read {variable}: {error}.") from None


class BuildSpec:
    """The sources and flags, for the installed TensorFlow.

    Paths are relative to a directory that contains `sources` and a symbolic link `tensorflow`, so
    the binary and its name do not depend on where the two packages are installed.
    """

    def __init__(self) -> None:
        self.sources = {
            f"tf_ops/{path.relative_to(PACKAGE_DIRECTORY)}": path.read_bytes()
            for path in sorted(PACKAGE_DIRECTORY.glob("cc/**/[!.]*"))
            if path.is_file()
        }
        self.compile_flags = [
            *runpy.run_path(str(PACKAGE_DIRECTORY / "cc/flags.bzl"))["COPTS"],
            *get_abi_flags(),
            "-Itf_ops/cc",
            *(f"-isystemtensorflow/{directory}" for directory in find_include_directories()),
        ]
        self.link_flags = ["-shared", "-Wl,--no-as-needed", *TENSORFLOW_LIBRARIES]
        if uses_libcxx():
            self.link_flags.append(LIBCXX_FLAG)
        self.user_flags = split_environment_variable("KERAS_OPT_CXXFLAGS")
        source_hashes = {name: _compute_hash(data) for name, data in self.sources.items()}
        self._inputs_hash = _compute_hash(
            [source_hashes, self.compile_flags, self.link_flags, _get_tensorflow_fingerprint()]
        )

    def get_stem(self, compiler: str | None, *, any_flags: bool = False) -> str:
        """Returns INPUTS-FLAGS-COMPILER, with a wildcard for a None `compiler` or `any_flags`."""
        flags = "*" if any_flags else _compute_hash(self.user_flags)
        return f"{self._inputs_hash}-{flags}-{'*' if compiler is None else _compute_hash(compiler)}"


def get_file_name(stem: str, library: Path) -> str:
    return f"{stem}-{_compute_hash(library.read_bytes())}.so"


def find_intact_libraries(directory: Path, stem: str) -> Iterator[Path]:
    """Yields the libraries whose contents match their name. A truncated one crashes `dlopen`."""
    for library in sorted(directory.glob(f"{stem}-*.so")):
        if library.name == get_file_name(library.name.rpartition("-")[0], library):
            yield library
