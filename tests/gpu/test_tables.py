"""Training of many embedding tables through `fit`, against the CPU kernels without XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.gpu.models import assert_cuda_kernels_run
from tests.support.assertions import assert_close

# Rows that are shorter than a vector, do not divide a block, or exceed one.
WIDTHS = [1, 6, 32, 32, 100, 300]
ROW_COUNT, BATCH_SIZE = 3000, 5000


def fit_recommender(optimizer, **compile_arguments):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    inputs = [keras.Input((), dtype="int32") for _ in WIDTHS]
    rows = [layers.Embedding(ROW_COUNT, width)(x) for width, x in zip(WIDTHS, inputs, strict=True)]
    model = keras.Model(inputs, keras.ops.sum(layers.Concatenate()(rows), -1))
    model.compile(optimizer, "mse", **compile_arguments)
    indices = np.int32(
        np.random.default_rng(0).zipf(1.2, (len(WIDTHS), 2 * BATCH_SIZE)) % ROW_COUNT
    )
    model.fit(list(indices), np.sin(indices[0]), BATCH_SIZE, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (keras_opt.Adagrad, {"initial_accumulator_value": 1e-4}),
        (keras_opt.AdamW, {"epsilon": 1e-3, "lazy": True}),
        (keras_opt.Adam, {"epsilon": 1e-3, "global_clipnorm": 0.1}),
    ],
)
def test_tables_with_skewed_indices_match_the_cpu(cls, arguments, rowwise):
    with assert_cuda_kernels_run():
        actual = fit_recommender(cls(0.002, rowwise=rowwise, **arguments))
    with tf.device("CPU"):
        expected = fit_recommender(cls(0.002, rowwise=rowwise, **arguments), jit_compile=False)
    assert_close(actual, expected)
