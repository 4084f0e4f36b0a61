workspace(name = "keras_opt")

load("//:bazel/tensorflow.bzl", "installed_tensorflow")

installed_tensorflow(name = "installed_tensorflow")
