"""Checks and times the CUDA kernels without TensorFlow. It runs on Python 3.12 and later."""
