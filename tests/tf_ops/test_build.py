"""The real loader and compiler, with a one-function library and a stub of TensorFlow.

The stubs keep each import under a second. tests/install covers the real library and TensorFlow.
"""

import os
import select
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.subprocesses import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "tf_ops"

TENSORFLOW_STUB = """
import ctypes, glob, os
from types import SimpleNamespace

for library in glob.glob(os.path.dirname(__file__) + "/*.so.2"):
    ctypes.CDLL(library)

class NotFoundError(Exception):
    message = property(str)

def load_op_library(path):
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise NotFoundError(error)

errors = SimpleNamespace(NotFoundError=NotFoundError)
version = SimpleNamespace(VERSION="2.22.1", GIT_VERSION="v2.22.1")
sysconfig = SimpleNamespace(
    get_lib=lambda: os.path.dirname(__file__), get_compile_flags=lambda: ["-DABI=1"]
)
"""

# A compiler wrapper that logs each source file. If STALL is set, it blocks in the link step, so
# that a test can kill it.
COMPILER_WRAPPER = """#!/bin/sh
case "$*" in
  --version) echo "${RELEASE:-1}"; exit ;;
  *" -c "*) for word; do case $word in *.cc) echo "$word" >> "$0.log" ;; esac; done ;;
  *library.so) [ -n "$STALL" ] && echo partial > library.so && echo > "$STALL" && sleep 60 ;;
esac
exec c++ "$@"
"""

LIBRARY_SOURCE = """#include "core/value.h"
extern "C" __attribute__((visibility("default"))) int get_value() { return VALUE; }
"""


def create_empty_library(path, *flags):
    subprocess.run(["c++", "-shared", *flags, "-xc++", os.devnull, "-o", path], check=True)


class Installation:
    """A package, a stub TensorFlow, a compiler and a cache, all at paths that need quoting."""

    def __init__(self, root):
        self.root = root
        self.package = root / "site packages/tf_ops"
        self.tensorflow = root / "site packages/tensorflow"
        self.cache_directory = root / "the [cache]"
        self.compiler = root / "my compiler"
        self.write_file(self.package / "__init__.py", "")
        self.write_file(self.package / "cc/core/value.cc", LIBRARY_SOURCE)
        self.set_value(42)
        shutil.copytree(PACKAGE_DIRECTORY / "_build", self.package / "_build")
        shutil.copy(PACKAGE_DIRECTORY / "cc/flags.bzl", self.package / "cc/flags.bzl")
        self.write_file(self.tensorflow / "__init__.py", TENSORFLOW_STUB)
        for name in ("framework", "cc"):
            library = self.tensorflow / f"libtensorflow_{name}.so.2"
            create_empty_library(library, f"-Wl,-soname,{library.name}")
        self.write_file(self.compiler, COMPILER_WRAPPER)
        self.compiler.chmod(0o755)

    def write_file(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def replace_in_file(self, path, old, new):
        assert old.encode() in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))

    def set_value(self, value):
        header = f"#ifndef VALUE\n#define VALUE {value}\n#endif\n"
        self.write_file(self.package / "cc/core/value.h", header)

    def start_import(self, **variables):
        # Without this capability, root is subject to file permissions.
        privilege_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
        program = "from tf_ops._build.loader import native; print(native.get_value())"
        return subprocess.Popen(
            [*privilege_prefix, sys.executable, "-B", "-c", program],
            cwd=self.package.parent,
            env={
                "PATH": os.environ["PATH"],
                "CXX": f"'{self.compiler}'",
                "KERAS_OPT_CACHE_DIR": str(self.cache_directory),
                **variables,
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def import_and_get_value(self, **variables):
        output, self.stderr = self.start_import(**variables).communicate()
        assert output, self.stderr
        return int(output)

    def import_and_get_error(self, **variables):
        output, stderr = self.start_import(**variables).communicate()
        assert not output
        return stderr.rpartition("\nImportError: ")[2]

    def get_compiled_sources(self):
        return Path(f"{self.compiler}.log").read_text().split()

    def get_cached_library(self):
        [library] = self.cache_directory.glob("*.so")
        return library

    def create_prebuilt_library(self, **variables):
        self.import_and_get_value(**variables)
        (self.package / "prebuilt").mkdir()
        library = self.get_cached_library().move_into(self.package / "prebuilt")
        shutil.rmtree(self.cache_directory)
        return library


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


def test_first_import_compiles_with_progress_and_later_imports_are_silent(installation):
    assert installation.import_and_get_value() == 42
    assert "compiling the kernels" in installation.stderr
    assert "[1/1] tf_ops/cc/core/value.cc" in installation.stderr
    assert installation.import_and_get_value() == 42
    assert installation.stderr == ""
    assert len(installation.get_compiled_sources()) == 1


def test_all_sources_are_compiled_slowest_first(installation):
    installation.write_file(installation.package / "cc/new/value.cc", "// hwy/foreach_target.h")
    installation.write_file(installation.package / "cc/tf/op.cc", '// #include "tensorflow/op.h"')
    installation.write_file(installation.package / "cc/tf/.#op.cc", "an editor's file")
    installation.import_and_get_value(PYTHON_CPU_COUNT="1")
    names = ["new/value.cc", "tf/op.cc", "core/value.cc"]
    assert installation.get_compiled_sources() == [f"tf_ops/cc/{name}" for name in names]


def test_changed_header_or_flags_trigger_rebuild(installation):
    installation.import_and_get_value()
    installation.set_value(7)
    assert installation.import_and_get_value() == 7
    assert installation.import_and_get_value(KERAS_OPT_CXXFLAGS="-DVALUE='4 + 4'") == 8
    installation.replace_in_file(installation.package / "cc/flags.bzl", '"-O2"', '"-DVALUE=9"')
    assert installation.import_and_get_value() == 9


def test_changed_compiler_version_triggers_rebuild(installation):
    installation.import_and_get_value()
    installation.import_and_get_value(RELEASE="2")
    assert len(installation.get_compiled_sources()) == 2


@pytest.mark.parametrize("prebuilt", [False, True], ids=["cached", "prebuilt"])
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("__init__.py", "v2.22.1", "v2.22.1-1-gabc"),
        ("__init__.py", "ABI=1", "ABI=0"),
        ("libtensorflow_framework.so.2", "__gmon_start__", "__gmon_other__"),
        ("libtensorflow_cc.so.2", "__gmon_start__", "__gmon_other__"),
    ],
)
def test_library_for_different_tensorflow_is_never_loaded(installation, prebuilt, file, old, new):
    installation.create_prebuilt_library() if prebuilt else installation.import_and_get_value()
    installation.replace_in_file(installation.tensorflow / file, old, new)
    assert "has no kernels for this build" in installation.import_and_get_error(CXX="missing")
    assert installation.import_and_get_value() == 42
    assert len(installation.get_compiled_sources()) == 2


def test_prebuilt_library_is_relocatable_and_needs_no_compiler_or_cache(installation):
    installation.create_prebuilt_library()
    installation.package = (
        installation.package.parent.move(installation.root / "elsewhere") / "tf_ops"
    )
    assert installation.import_and_get_value(CXX="missing") == 42
    assert not installation.cache_directory.exists()


def test_user_flags_override_prebuilt_library(installation):
    installation.create_prebuilt_library(KERAS_OPT_CXXFLAGS="-DVALUE=1")
    assert installation.import_and_get_value() == 1
    assert installation.import_and_get_value(KERAS_OPT_CXXFLAGS="-DVALUE=2") == 2


def test_prebuilt_library_with_missing_dependency_is_skipped(installation):
    newer = installation.root / "libnewer.so"
    create_empty_library(newer)
    installation.create_prebuilt_library(KERAS_OPT_CXXFLAGS=f"-DVALUE=1 -Wl,--no-as-needed {newer}")
    newer.unlink()
    assert installation.import_and_get_value() == 42
    assert "libnewer.so" in installation.stderr


def test_cached_library_needs_no_compiler_or_write_access(installation):
    installation.import_and_get_value(KERAS_OPT_CXXFLAGS="-DVALUE=1")
    assert "has no kernels" in installation.import_and_get_error(CXX="missing")
    installation.import_and_get_value()
    installation.cache_directory.chmod(0o555)
    assert installation.import_and_get_value(CXX="missing") == 42


def test_concurrent_imports_compile_once(installation):
    processes = [installation.start_import() for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["42\n"] * 8
    assert len(installation.get_compiled_sources()) == 1


def test_killed_build_does_not_block_next_build(installation):
    pipe = installation.root / "pipe"
    os.mkfifo(pipe)
    with (
        open(os.open(pipe, os.O_RDWR)) as stalled,
        installation.start_import(STALL=str(pipe)) as process,
    ):
        assert select.select([stalled], [], [], 60)[0]
        os.killpg(process.pid, signal.SIGKILL)
    assert list(installation.cache_directory.glob("*/library.so"))
    assert installation.import_and_get_value() == 42
    assert {path.suffix for path in installation.cache_directory.iterdir()} <= {".so", ".lock"}


@pytest.mark.parametrize("prebuilt", [False, True], ids=["cached", "prebuilt"])
def test_truncated_library_is_rebuilt_once(installation, prebuilt):
    installation.import_and_get_value()
    os.truncate(
        installation.create_prebuilt_library() if prebuilt else installation.get_cached_library(),
        4096,
    )
    assert installation.import_and_get_value() == installation.import_and_get_value() == 42
    assert len(installation.get_compiled_sources()) == 2


def test_read_only_installation_builds(installation):
    subprocess.run(["chmod", "-R", "a-w", installation.package.parent], check=True)
    assert installation.import_and_get_value() == 42


def test_default_cache_is_private_to_user(installation):
    installation.import_and_get_value(KERAS_OPT_CACHE_DIR="", HOME=str(installation.root))
    installation.cache_directory = installation.root / ".cache/keras-opt"
    assert installation.get_cached_library().is_file()
    assert stat.S_IMODE(installation.cache_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("mode", [0o770, 0o1777], ids=oct)
def test_cache_writable_by_others_is_rejected(installation, mode):
    installation.import_and_get_value()
    installation.cache_directory.chmod(mode)
    assert f"chmod go-w '{installation.cache_directory}'" in installation.import_and_get_error()


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the owner of a directory requires root")
def test_cache_owned_by_another_user_is_rejected(installation):
    installation.import_and_get_value()
    os.chown(installation.cache_directory, 54321, -1)
    assert "belongs to another user" in installation.import_and_get_error()


@pytest.mark.parametrize("subdirectory", [".", "new"])
def test_unwritable_cache_error_names_environment_variable(installation, subdirectory):
    installation.cache_directory.mkdir(0o500)
    error = installation.import_and_get_error(
        KERAS_OPT_CACHE_DIR=str(installation.cache_directory / subdirectory)
    )
    assert "cannot write" in error
    assert str(installation.cache_directory) in error
    assert "set KERAS_OPT_CACHE_DIR" in error


@pytest.mark.parametrize("compiler", ["missing", "env missing"])
def test_missing_compiler_error_includes_install_command(installation, compiler):
    error = installation.import_and_get_error(CXX=compiler)
    assert f"`{compiler}`" in error
    assert "apt-get install g++" in error


@pytest.mark.parametrize("compiler", ["missing", "g++"])
def test_tensorflow_built_on_libcxx_asks_for_clang(installation, compiler):
    installation.replace_in_file(
        installation.tensorflow / "__init__.py", "-DABI=1", "-stdlib=libc++"
    )
    error = installation.import_and_get_error(CXX=compiler)
    assert "apt-get install clang" in error
    assert "install g++" not in error


@pytest.mark.parametrize("directory", ["highway", "highway+"])
def test_highway_headers_are_found_under_any_directory_name(installation, directory):
    installation.write_file(installation.package / "cc/core/value.h", '#include "hwy/base.h"')
    header = installation.tensorflow / "include/external" / directory / "hwy/base.h"
    installation.write_file(header, "#define VALUE 5")
    assert installation.import_and_get_value() == 5


def test_compile_error_is_reported_and_leaves_no_files(installation):
    installation.set_value("undeclared_name")
    error = installation.import_and_get_error()
    assert "could not compile" in error
    assert "undeclared_name" in error
    assert {path.suffix for path in installation.cache_directory.iterdir()} <= {".lock"}


def test_load_error_includes_linker_message(installation):
    installation.set_value("({ extern int undefined_variable; undefined_variable; })")
    error = installation.import_and_get_error()
    assert "could not load" in error
    assert "undefined symbol: undefined_variable" in error


def test_unbalanced_quote_error_names_environment_variable(installation):
    assert "cannot read KERAS_OPT_CXXFLAGS" in installation.import_and_get_error(
        KERAS_OPT_CXXFLAGS="'"
    )


def test_cpath_does_not_override_tensorflow_headers(installation):
    installation.write_file(installation.package / "cc/core/value.h", '#include "absl/config.h"')
    installation.write_file(installation.tensorflow / "include/absl/config.h", "#define VALUE 1")
    installation.write_file(installation.root / "other/absl/config.h", "#define VALUE 2")
    assert installation.import_and_get_value(CPATH=str(installation.root / "other")) == 1
