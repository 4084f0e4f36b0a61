"""Writes the fixtures of a stored format: `python -m tests.support.stored_formats DIRECTORY`.

The fixtures of a format are written once and never regenerated, because every later release must
resume from them. State that is added within a format gets a directory of its own, which has only
the configurations named after DIRECTORY.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_opt
import tf_ops

CONFIGS = {
    "float32": ("float32", {"gradient_accumulation_steps": 3, "nesterov": True}),
    "bfloat16_state": ("float32", {"state_dtype": "bfloat16"}),
    "int8_state": ("float32", {"state_dtype": "int8", "lazy": True}),
    "masters": ("bfloat16", {"use_ema": True}),
    "masters_24": ("bfloat16", {"use_ema": True, "master_weight_bits": 24}),
    "masters_16": ("bfloat16", {"master_weight_bits": 16}),
    "rowwise": ("float32", {"rowwise": True, "lazy": True}),
    "muon": ("float32", {}),
    "adafactor": ("float32", {}),
    "schedule_free": ("float32", {}),
}
# Every other configuration has AdamW.
OPTIMIZER_CLASSES = {
    "muon": keras_opt.Muon,
    "adafactor": keras_opt.Adafactor,
    "schedule_free": keras_opt.ScheduleFreeAdamW,
}


def create_compiled_model(config_name):
    """Returns a model whose embedding table is, for int8 state, the minimum quantized size."""
    policy, arguments = CONFIGS[config_name]
    row_count = 512 if config_name == "int8_state" else 8
    layers = [
        keras.layers.Embedding(row_count, 8, "ones", dtype=policy),
        keras.layers.Dense(1, kernel_initializer="ones", dtype=policy),
    ]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    optimizer_class = OPTIMIZER_CLASSES.get(config_name, keras_opt.AdamW)
    inner = optimizer_class(0.01, weight_decay=0.5, global_clipnorm=1.0, **arguments)
    if config_name == "muon":
        inner.set_weight_options(var_names="kernel", orthogonalize=True)
    elif config_name == "masters_16":
        inner.set_weight_options(var_names="embeddings", state_dtype="bfloat16")
    inner.set_weight_options(
        var_names="kernel",
        l2=0.1,
        learning_rate_scale=keras.optimizers.schedules.CosineDecay(1.0, 20),
    )
    model.compile(keras_opt.LossScaleOptimizer(inner, 8.0, 3, min_scale=2.0), "mse")
    return model


def train_model(model):
    """Runs four steps, and returns the master weights followed by the loss scale."""
    for step in range(4):
        model.train_on_batch(np.array([0, 3, 3, step]), np.array([[1.0], [9.0], [2.0], [step]]))
    weights = [model.optimizer.master_weight(w).numpy().ravel()[:64] for w in model.weights]
    return np.concatenate([*weights, [model.optimizer.dynamic_scale.numpy()]])


def create_checkpoint(model):
    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


class AllOpsModule(tf.Module):
    def __init__(self):
        self.adam_variables = [tf.Variable(tf.fill([3, 2], x)) for x in (1.0, 0.0, 0.0)]
        inner = keras_opt.Lamb(0.1, global_clipnorm=1.0, use_ema=True)
        self.optimizer = keras_opt.LossScaleOptimizer(inner, 0.5, 1, min_scale=0.25)
        self.optimizer.build(self.adam_variables[:1])
        self.weights = [
            tf.Variable(tf.ones([3, 2], dtype), name="embeddings")
            for dtype in (tf.bfloat16, tf.float16, *[tf.float32] * 4)
        ]
        self.other_optimizers = [
            keras_opt.SGD(0.1, master_weight_bits=24),
            keras_opt.SGD(0.1, master_weight_bits=16),
            keras_opt.Adagrad(0.1, rowwise=True),
            *(optimizer_class(0.1) for optimizer_class in OPTIMIZER_CLASSES.values()),
        ]
        self.other_optimizers[3].set_weight_options(orthogonalize=True)
        for optimizer, weight in zip(self.other_optimizers, self.weights, strict=True):
            optimizer.build([weight])

    @tf.function(input_signature=[tf.TensorSpec([3, 2])])
    def step(self, x):
        with tf.GradientTape() as tape:
            w = self.adam_variables[0] * x
            parts = [tf_ops.clip_by_norm(w, 1.0, [1]), tf_ops.clip_by_value(w, 0.0, 2.0)]
            parts, norm = tf_ops.clip_by_global_norm(parts, 1.0)
            parts += tf_ops.clip_by_global_norm([w], 1.0, use_norm=norm)[0]
            loss = tf.reduce_sum(tf.sin(parts)) + tf_ops.global_norm([w])
        gradient = tape.gradient(loss, self.adam_variables[0])
        tf_ops.apply_adam(*self.adam_variables, 0.9, 0.99, 0.1, 0.9, 0.99, 1e-7, gradient)
        self.optimizer.apply([tf.IndexedSlices(gradient, tf.constant([2, 0, 2]))])
        # This reads and writes a slice of a flat buffer.
        velocity = self.optimizer.variables[-1]
        velocity.assign(velocity * 2)
        gradient += velocity
        for optimizer, weight in zip(self.other_optimizers, self.weights, strict=True):
            optimizer.apply([tf.cast(x, weight.dtype)])
            gradient += tf.cast(optimizer.master_weight(weight), tf.float32)
        return tf_ops.gradient_descent_update(self.adam_variables[0], 0.5, gradient)


STEP_INPUT = tf.constant([[1.0, 2.0], [3.0, 0.1], [-1.0, 0.5]])


def write_fixtures(output_directory, config_names):
    output_directory.mkdir()
    expected = {}
    for config_name in config_names:
        model = create_compiled_model(config_name)
        model.optimizer.exclude_from_weight_decay(var_names=["bias"])
        train_model(model)
        model.save(output_directory / f"{config_name}.keras")
        if config_name not in ("float32", "bfloat16_state", "masters_16"):
            model.save_weights(output_directory / f"{config_name}.weights.h5")
            create_checkpoint(model).write(str(output_directory / config_name))
        expected[config_name] = train_model(model)
    module = AllOpsModule()
    module.step(STEP_INPUT)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(output_directory / "saved_model"), options=options)
    np.savez(output_directory / "expected.npz", saved_model=module.step(STEP_INPUT), **expected)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]), sys.argv[2:] or CONFIGS)
