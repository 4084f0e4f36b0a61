"""Shared by the tests of moving averages."""

import keras
import numpy as np
import tensorflow as tf

import keras_opt

WRAPPERS = {
    "unwrapped": lambda optimizer: optimizer,
    "loss_scale": lambda optimizer: keras_opt.LossScaleOptimizer(optimizer, 1.0),
    "multi": lambda optimizer: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(optimizer)
    ),
}


def create_averaging_sgd(cls=keras_opt.SGD, **arguments):
    """With unit gradients, a weight goes 0, -1, -2, -3, and its average -1, -1.5, -2.25."""
    return cls(1.0, use_ema=True, ema_momentum=0.5, **arguments)


def apply_unit_gradients(optimizer, weights, step_count):
    for _ in range(step_count):
        optimizer.apply([tf.ones(w.shape, w.dtype) for w in weights], weights)


def create_linear_model(optimizer, initial_value=0.0, constraint=None, dtype="float32"):
    """Returns `w * x` with the loss `mean(w * x)`. For `x = 1` the loss is `w`, with gradient 1."""
    layer = keras.layers.Dense(
        1,
        use_bias=False,
        kernel_initializer=keras.initializers.Constant(initial_value),
        kernel_constraint=constraint,
        dtype=dtype,
    )
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(optimizer, lambda targets, outputs: keras.ops.mean(outputs))
    return model


def fit_linear_model(model, callbacks=(), epochs=1, value=1.0, validate=True):
    """Runs two steps an epoch on `x = value`, and returns the validation losses at `x = 1`."""
    x, ones = np.full((2, 1, 1), value, "float32"), np.ones((1, 1), "float32")
    history = model.fit(
        tf.data.Dataset.from_tensor_slices((x, x)),
        epochs=epochs,
        shuffle=False,
        validation_data=tf.data.Dataset.from_tensors((ones, ones)) if validate else None,
        callbacks=list(callbacks),
        verbose=0,
    )
    return history.history.get("val_loss")


def get_linear_weight(model):
    return float(model.get_weights()[0].item())
