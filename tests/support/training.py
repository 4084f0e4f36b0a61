"""Shared by the optimizer tests: the optimizer configurations and a training loop."""

import contextlib
import functools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tf_ops._runtime import dispatch

# Maps a configuration name to a class name and its arguments. There is one entry for each variant
# of each update rule, so a new optimizer adds an entry.
OPTIMIZER_CONFIGS = {
    "adam": ("Adam", {}),
    "amsgrad": ("Adam", {"amsgrad": True, "beta_2": 0.9}),
    "adamw": ("AdamW", {"weight_decay": 0.1}),
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.8, "nesterov": True}),
    "rmsprop": ("RMSprop", {}),
    "rmsprop_centered": ("RMSprop", {"centered": True}),
    "rmsprop_momentum": ("RMSprop", {"momentum": 0.5, "centered": True, "rho": 0.95}),
    "adagrad": ("Adagrad", {"initial_accumulator_value": 0.3}),
    "adadelta": ("Adadelta", {"epsilon": 1e-3}),
    "adamax": ("Adamax", {}),
    "nadam": ("Nadam", {}),
    "lion": ("Lion", {}),
    "lamb": ("Lamb", {}),
    "ftrl": ("Ftrl", {}),
    "ftrl_regularized": (
        "Ftrl",
        {
            "learning_rate_power": -0.7,
            "l1_regularization_strength": 0.2,
            "l2_regularization_strength": 0.1,
            "l2_shrinkage_regularization_strength": 0.05,
            "beta": 0.1,
        },
    ),
}
# The same for the optimizers whose results or variables differ from those of their stock class.
CORRECTED_CONFIGS = {
    "adafactor": ("Adafactor", {}),
    "muon": ("Muon", {}),
    "schedule_free": ("ScheduleFreeAdamW", {"warmup_steps": 2, "weight_decay": 0.1}),
}
MODES = ["eager", "graph", "xla"]
SHAPES = [(9, 5), (5,), (), (3, 4, 25)]
allow_fallback = pytest.mark.filterwarnings("ignore:.*runs in plain TensorFlow")


@functools.cache
def create_fallback_subclass(cls):
    """Returns a subclass that overrides `update_step`, which selects the fallback backend."""

    class OverridesUpdateStep(cls):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    return OverridesUpdateStep


def create_optimizer(config_name, backend="fused", **arguments):
    """Creates an optimizer. `backend` is "fused", "fallback" or "stock" (Keras's own class)."""
    name, defaults = (OPTIMIZER_CONFIGS | CORRECTED_CONFIGS)[config_name]
    cls = getattr(keras.optimizers if backend == "stock" else keras_opt, name)
    cls = create_fallback_subclass(cls) if backend == "fallback" else cls
    return cls(**{"learning_rate": 0.01, **defaults, **arguments})


@contextlib.contextmanager
def record_kernels():
    """Yields a list that receives the name of each kernel that is executed or traced."""
    kernel_names, run_kernel = [], dispatch.run_kernel

    def record_and_run(kernel, *args, **kwargs):
        kernel_names.append(kernel)
        return run_kernel(kernel, *args, **kwargs)

    with mock.patch.object(dispatch, "run_kernel", record_and_run):
        yield kernel_names


def create_variables(shapes=SHAPES, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
    return [
        keras.Variable(rng.normal(size=shape), dtype=dtype, name=f"w{i}")
        for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]


def create_gradients(weights, step_count, seed=1, dtype=None):
    rng = np.random.default_rng(seed)
    return [
        [tf.cast(rng.normal(size=tuple(w.shape)), dtype or w.dtype) for w in weights]
        for _ in range(step_count)
    ]


def compile_for_mode(mode, function):
    return (
        function
        if mode == "eager"
        else tf.function(function, jit_compile=mode == "xla", autograph=False)
    )


def apply_gradients(optimizer, weights, batches, mode="eager"):
    """Applies each list of gradients in `batches`, and returns the values of `weights`."""
    run_step = compile_for_mode(mode, lambda grads: optimizer.apply(grads, weights))
    for grads in batches:
        run_step(grads)
    return read_values(weights)


def read_values(tensors):
    return [np.array(tensor.numpy()) for tensor in tensors]


def snapshot_state(optimizer, weights):
    """Returns the weights, the optimizer's variables and the master weights as arrays."""
    return read_values([*weights, *optimizer.variables])


def create_model(policy="float32", seed=0, width=8):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(width, "tanh", name="first", dtype=policy),
            layers.Dense(width, "tanh", name="second", dtype=policy),
            layers.Dense(1, name="head", dtype=policy),
        ],
        name="net",
    )


def fit_model(model, epochs=1, validate=False, **arguments):
    """Trains on four batches of eight, from a dataset: for arrays, `fit` traces a slow pipeline."""
    x = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")

    def create_dataset(targets):
        return tf.data.Dataset.from_tensor_slices((x, targets)).batch(8, drop_remainder=True)

    if validate:
        arguments["validation_data"] = create_dataset(x[:, :1])
    arguments = {"epochs": epochs, "shuffle": False, "verbose": 0, **arguments}
    return model.fit(create_dataset(x[:, :1] - x[:, 1:2]), **arguments).history
