load("//:bazel/tensorflow.bzl", "abi_flags")
load("//:tf_ops/cc/flags.bzl", "COPTS")

package(default_visibility = ["//visibility:public"])

# TensorFlow's and Highway's headers and code. A workspace that builds TensorFlow from source
# names its own target: --@keras_opt//:tensorflow=//some:target.
label_flag(
    name = "tensorflow",
    build_setting_default = "@installed_tensorflow//:tensorflow",
)

abi_flags(
    name = "abi_flags",
    library = ":tensorflow",
)

# Registers the ops in any binary that depends on it.
cc_library(
    name = "ops",
    srcs = glob(["tf_ops/cc/**/*.cc"]),
    # cuda/compiler.cc embeds files by their path from this repository's root.
    copts = COPTS + [
        "$(ABI_FLAGS)",
        "-Iexternal/" + repository_name().lstrip("@"),
    ],
    includes = ["tf_ops/cc"],
    linkstatic = True,
    textual_hdrs = glob(
        ["tf_ops/cc/**"],
        exclude = ["**/*.cc"],
    ),
    toolchains = [":abi_flags"],
    deps = [":tensorflow"],
    alwayslink = True,
)

# For `tf.load_op_library`.
cc_binary(
    name = "libkeras_opt.so",
    linkshared = True,
    deps = [":ops"],
)

# Runs the Python tests on that library: a few by default, or those that --test_arg names.
sh_test(
    name = "test",
    timeout = "long",
    srcs = ["@installed_tensorflow//:python.sh"],
    args = [
        "$(rootpath bazel/run_tests.py)",
        "$(rootpath :libkeras_opt.so)",
    ],
    data = glob(
        [
            "*.md",
            "benchmarks/**",
            "docs/**",
            "examples/**",
            "keras_opt/**",
            "scripts/**",
            "tests/**",
            "tf_ops/**",
        ],
        exclude = ["**/__pycache__/**"],
    ) + [
        "bazel/run_tests.py",
        "pyproject.toml",
        ":libkeras_opt.so",
    ],
    # A sandbox could hide the Python, which is outside the workspace.
    tags = ["no-sandbox"],
)
