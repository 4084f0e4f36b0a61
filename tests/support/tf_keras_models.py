"""Small `tf_keras` models and their data."""

import numpy as np
import tf_keras

ROW_COUNT = 40


def create_model(policy="float32"):
    """Returns a model with an embedding table, whose weights are the same in every call."""
    layers = tf_keras.layers
    previous_policy = tf_keras.mixed_precision.global_policy()
    tf_keras.mixed_precision.set_global_policy(policy)
    try:
        model = tf_keras.Sequential(
            [
                tf_keras.Input((2,), dtype="int32"),
                layers.Embedding(ROW_COUNT, 4, name="table"),
                layers.Flatten(),
                layers.Dense(6, "tanh", name="hidden"),
                layers.Dense(1, name="head", dtype="float32"),
            ]
        )
    finally:
        tf_keras.mixed_precision.set_global_policy(previous_policy)
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.5, weight.shape) for weight in model.get_weights()])
    return model


def create_data():
    """Returns 4 batches of 8 examples. No index occurs twice in a batch."""
    rng = np.random.default_rng(1)
    x = np.concatenate([rng.permutation(ROW_COUNT)[:16].reshape(8, 2) for _ in range(4)])
    return x.astype("int32"), np.sin(x[:, :1] - x[:, 1:]).astype("float32")


def fit_model(model, epochs=1, **arguments):
    x, y = create_data()
    return model.fit(x, y, 8, epochs, verbose=0, shuffle=False, **arguments).history


def train_model(optimizer, policy="float32", epochs=1, callbacks=None, **compile_arguments):
    model = create_model(policy)
    model.compile(optimizer, "mse", **compile_arguments)
    fit_model(model, epochs, callbacks=callbacks)
    return model
