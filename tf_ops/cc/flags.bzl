"""The kernels' compiler flags. Bazel loads this file, and the package runs it as Python."""

COPTS = [
    "-std=c++17",
    "-O2",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    # The compiler may not fuse a multiply and an add by itself: that would change the rounding.
    "-ffp-contract=off",
    "-fno-math-errno",
]
