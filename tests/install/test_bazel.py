"""Bazel builds the library in this workspace and as a dependency. Requires `bazel` on PATH."""

import shutil
import sys

import pytest

# Bazel downloads three rule sets for its own toolchains. The parts that it uses only forward to
# native rules, so these stubs let it run offline.
RULE_STUB_FILES = {
    "WORKSPACE": "",
    "BUILD": "",
    "bzl_library.bzl": "def bzl_library(**kwargs): pass",
    "cc/BUILD": "",
    "cc/defs.bzl": """
def cc_library(**kwargs): native.cc_library(**kwargs)
def cc_toolchain(**kwargs): native.cc_toolchain(**kwargs)
def cc_toolchain_suite(**kwargs): native.cc_toolchain_suite(**kwargs)
""",
    "python/BUILD": "",
    "python/defs.bzl": """
def py_binary(**kwargs): pass
def py_test(**kwargs): pass
""",
}

# A server that has its own TensorFlow target, and finds ops by their static registration.
SERVER_FILES = {
    "WORKSPACE": 'local_repository(name = "keras_opt", path = "../keras-opt")',
    ".bazelrc": "common --noenable_bzlmod\nbuild --@keras_opt//:tensorflow=//:tensorflow",
    "BUILD": """
cc_library(name = "tensorflow", hdrs = ["registry.h"], visibility = ["//visibility:public"])
cc_binary(name = "server", srcs = ["server.cc"], deps = [":tensorflow", "@keras_opt//:ops"])
""",
    "registry.h": "extern int registered;",
    "server.cc": "int registered = 0;\nint main() { return registered != 17; }",
}

# A stub op replaces the real sources, which would double the compile time.
STUB_OP_FILES = {
    "tf/op.cc": '#include "core/op.h"\nstatic const int op = registered = kStandard;',
    "cuda/text.cc": r'asm(".section .rodata; .incbin \"tf_ops/cc/core/op.h\"; .text");',
    "core/op.h": '#include "registry.h"\ninline constexpr int kStandard = __cplusplus / 100 % 100;',
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.fixture
def run_bazel(run_command, tmp_path):
    write_files(tmp_path / "rules", RULE_STUB_FILES)
    offline_flags = ["--repository_disable_download"]
    for name in ("bazel_skylib", "rules_cc", "rules_python"):
        offline_flags.append(f"--override_repository={name}={tmp_path / 'rules'}")

    def run_bazel(command, *arguments, cwd):
        startup_command = ["bazel", "--batch", f"--output_base={tmp_path / 'output'}"]
        return run_command(*startup_command, command, *offline_flags, *arguments, cwd=cwd)

    return run_bazel


def test_python_tests_pass_on_bazel_library(run_bazel, checkout, monkeypatch):
    monkeypatch.setenv("PYTHON_BIN_PATH", sys.executable)
    # The rules are under test here, and not the optimizer of the compiler. Two SIMD targets remain,
    # so Highway still includes each source file by its path.
    fast_build_flag = "--per_file_copt=.*@-O0,-DHWY_BROKEN_TARGETS=HWY_AVX3"
    assert "1 test passes" in run_bazel("test", fast_build_flag, "//...", cwd=checkout)


def test_dependent_workspace_links_ops_to_its_own_tensorflow(run_bazel, checkout, tmp_path):
    dependency = tmp_path / "keras-opt"
    shutil.copytree(checkout, dependency, ignore=shutil.ignore_patterns("bazel-*", "*.cc"))
    write_files(dependency / "tf_ops/cc", STUB_OP_FILES)
    write_files(tmp_path / "server", SERVER_FILES)
    assert "Running command line" in run_bazel("run", "//:server", cwd=tmp_path / "server")
