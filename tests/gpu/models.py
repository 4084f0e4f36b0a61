"""A small model with an embedding table, and a check that the CUDA kernels trained it."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

from tf_ops._runtime import cuda

HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
# Without a GPU, "auto" is the same as False.
JIT_COMPILE_VALUES = ["auto", False] if HAS_GPU else ["auto"]
ROW_COUNT = 50


@contextlib.contextmanager
def assert_cuda_kernels_run():
    """Without a GPU, pytest's warning filter already fails a test that leaves the fused path."""
    launch_count = cuda.get_launch_count()
    yield
    assert (cuda.get_launch_count() > launch_count) == HAS_GPU


def create_model(policy="float32", *, table_device=None):
    keras.utils.set_random_seed(0)
    table = keras.layers.Embedding(ROW_COUNT, 8, name="table", dtype=policy)
    # `tf.device(None)` would clear an enclosing device scope.
    with tf.device(table_device) if table_device else contextlib.nullcontext():
        table.build()
    inputs = keras.Input((1,), dtype="int32")
    hidden = keras.layers.Flatten(dtype=policy)(table(inputs))
    hidden = keras.layers.Dense(600, "tanh", name="hidden", dtype=policy)(hidden)
    model = keras.Model(inputs, keras.layers.Dense(1, name="head", dtype=policy)(hidden))
    model.dtype_policy = policy
    return model


def create_data(*, unique_indices=True):
    """Four batches of eight. Stock Keras is wrong for an index that repeats within a batch."""
    indices = np.random.default_rng(0).permutation(ROW_COUNT)[:32, None].astype("int32")
    indices = indices if unique_indices else indices % 5
    return indices, np.sin(indices).astype("float32")


def fit_model(model, optimizer=None, *, epochs=2, data=None, **compile_arguments):
    """Trains with the defaults of `compile` and `fit`, and returns the weights."""
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_arguments)
    model.fit(*(data or create_data()), batch_size=8, epochs=epochs, shuffle=False, verbose=0)
    return model.get_weights()
