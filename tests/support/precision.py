"""The precision of matrix products on a GPU."""

import contextlib

import tensorflow as tf


@contextlib.contextmanager
def use_tensor_float_32(is_enabled):
    """Sets TensorFloat-32, which also decides whether Muon iterates in float16."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(is_enabled)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
