"""Rules that take the headers and the C++ ABI from the TensorFlow that pip installed."""

_QUERY = """
import json, runpy, sys
spec = runpy.run_path(sys.argv[1])
root, flags = str(spec["TENSORFLOW_DIRECTORY"]), spec["get_abi_flags"]()
print(json.dumps([sys.executable, root, flags, spec["find_include_directories"]()]))
"""

_BUILD = """
package(default_visibility = ["//visibility:public"])

exports_files(["python.sh"])

cc_library(
    name = "tensorflow",
    srcs = glob(["*.so.2"]),
    defines = {defines},
    includes = {includes},
    linkopts = {linkopts},
    # The rest of external/ is thousands of files that every sandbox would have to link.
    textual_hdrs = glob(["include/**"], exclude = ["include/external/**"]) +
                   glob([directory + "/**" for directory in {includes}[1:]]),
)
"""

_CLANG_HINT = (
    "This TensorFlow is built on libc++, so the kernels need Clang and libc++: run " +
    "`apt-get install clang-19 libc++-19-dev libc++abi-19-dev` and set CC=clang-19."
)

def _installed_tensorflow(ctx):
    python = ctx.os.environ.get("PYTHON_BIN_PATH") or "python3"
    result = ctx.execute([python, "-c", _QUERY, ctx.path(Label("//:tf_ops/_build/build_spec.py"))])
    if result.return_code:
        fail((
            "{} cannot import TensorFlow. Activate the environment that has it, or set " +
            "PYTHON_BIN_PATH to its Python.\n{}"
        ).format(python, result.stderr))
    executable, root, flags, includes = json.decode(result.stdout.splitlines()[-1])
    for name in ["include", "libtensorflow_cc.so.2", "libtensorflow_framework.so.2"]:
        ctx.symlink(root + "/" + name, name)
    ctx.file("python.sh", "#!/bin/sh\nexec '%s' \"$@\"\n" % executable.replace("'", "'\\''"))
    defines = [flag.removeprefix("-D") for flag in flags if flag.startswith("-D")]
    linkopts = [flag for flag in flags if not flag.startswith("-D")]
    if "-stdlib=libc++" in flags:
        # Bazel links with the C driver, which adds no C++ library.
        linkopts.append("-lc++")
        if "clang" not in ctx.os.environ.get("CC", ""):
            # This is not an error, because the workspace may register a Clang toolchain.
            print(_CLANG_HINT)  # buildifier: disable=print
    ctx.file("BUILD", _BUILD.format(defines = defines, includes = includes, linkopts = linkopts))

installed_tensorflow = repository_rule(
    implementation = _installed_tensorflow,
    doc = "Links to the TensorFlow of $PYTHON_BIN_PATH, or else of the python3 on the PATH.",
    environ = ["CC", "PATH", "PYTHON_BIN_PATH"],
    local = True,
)

def _abi_flags(ctx):
    inputs = ctx.attr.library[CcInfo].linking_context.linker_inputs.to_list()
    flags = [x for i in inputs for x in i.user_link_flags if x.startswith(("--std=", "-stdlib="))]
    return [platform_common.TemplateVariableInfo({"ABI_FLAGS": " ".join(flags)})]

abi_flags = rule(
    implementation = _abi_flags,
    doc = "Sets $(ABI_FLAGS) to the C++ standard and standard library among the linkopts of " +
          "`library`. A cc_library cannot pass copts to its dependents.",
    attrs = {"library": attr.label(providers = [CcInfo])},
)
