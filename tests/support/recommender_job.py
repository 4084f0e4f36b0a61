"""Prints what adapters/test_recommenders.py checks, from a process with `TF_USE_LEGACY_KERAS`."""

import json

# This import sets the variable, so it must precede that of TensorFlow.
from examples import recommender

# isort: split
import numpy as np
import tensorflow as tf

import keras_opt
from tests.support.training import record_kernels


def compute_losses(data, optimizer):
    """Returns the loss of each step, on batches in which no file or module occurs twice."""
    rng, model = np.random.default_rng(0), recommender.TwoTowerModel(data)
    model.compile(optimizer)
    counts = data.file_count, data.module_count
    batches = [np.stack([rng.permutation(count)[:64] for count in counts], 1) for _ in range(3)]
    losses = []
    callback = tf.keras.callbacks.LambdaCallback(
        on_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    dataset = tf.data.Dataset.from_tensor_slices(batches * 5)
    model.fit(dataset, verbose=0, callbacks=[callback])
    return losses


def main():
    data = recommender.load_interactions()
    results = {"recall": recommender.compare_optimizers(5)}
    for name in "Adagrad", "Adam":
        with record_kernels() as kernel_names:
            adapter = keras_opt.as_tf_keras_optimizer(getattr(keras_opt, name)(0.1))
            actual = compute_losses(data, adapter)
        assert "Apply" in kernel_names
        results[name] = actual, compute_losses(data, getattr(tf.keras.optimizers, name)(0.1))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
