"""A training run whose result must not depend on how a batch is sharded among replicas."""

import functools

import keras
import numpy as np
import tensorflow as tf

import keras_opt
from tests.support.training import create_optimizer

CONFIGS = {
    "default": ("adam", {}),
    "clipnorm": ("momentum", {"clipnorm": 0.5, "weight_decay": 0.1, "loss_scale_factor": 4.0}),
    "clipvalue": ("nadam", {"clipvalue": 0.5, "use_ema": True, "ema_overwrite_frequency": 2}),
    "accumulation": ("lamb", {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2}),
    "lazy": ("adamw", {"lazy": True, "state_dtype": "int8", "global_clipnorm": 1.0}),
    "bfloat16": ("rmsprop", {"state_dtype": "bfloat16", "use_ema": True}),
    "24 bits": ("adam", {"master_weight_bits": 24, "use_ema": True}),
    "16 bits": ("momentum", {"master_weight_bits": 16}),
}
STEP_COUNT = 6


def create_optimizer_and_weights(config_name, backend="fused"):
    optimizer_config_name, arguments = CONFIGS[config_name]
    rng = np.random.default_rng(0)
    shapes = [(600, 8), (300, 300), (4,), (3,), (2,), ()]
    dtypes = ["float32", "float32", "float16", "float64", "float32", "float32"]
    weights = [
        keras.Variable(rng.normal(size=s), dtype=d, name=f"w{i}")
        for i, (s, d) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    weights[4].constraint = keras.constraints.NonNeg()
    weights[5].overwrite_with_gradient = True
    optimizer = create_optimizer(optimizer_config_name, backend, **arguments)
    optimizer.set_weight_options(var_names="w1", l2=0.01, learning_rate_scale=0.5)
    if "loss_scale_factor" not in arguments:
        optimizer = keras_opt.LossScaleOptimizer(optimizer, 8.0, 2)
    optimizer.build(weights)
    return optimizer, weights


def create_shard_gradients(weights, step_index, shard_index):
    """Returns one of two shards of gradients: small integers, whose sum is exact in any order."""
    seed = tf.stack([tf.cast(step_index, tf.int32), tf.cast(shard_index, tf.int32)])
    sample_integers = lambda shape: tf.random.stateless_uniform(shape, seed, -9, 9, tf.int32)  # noqa: E731
    grads = [tf.cast(sample_integers(w.shape), w.dtype) for w in weights]
    grads[0] = tf.IndexedSlices(grads[0][:5], sample_integers([5]) + 9, tf.shape(weights[0]))
    return grads


def create_batch_gradients(weights, step_index):
    (table_a, *a) = create_shard_gradients(weights, step_index, 0)
    (table_b, *b) = create_shard_gradients(weights, step_index, 1)
    rows, indices = (
        tf.concat([getattr(t, x) for t in (table_a, table_b)], 0) for x in ("values", "indices")
    )
    return [tf.IndexedSlices(rows, indices), *(x + y for x, y in zip(a, b, strict=True))]


@functools.cache
def train_on_one_replica(config_name, backend="fused"):
    optimizer, weights = create_optimizer_and_weights(config_name, backend)
    run_step = tf.function(lambda i: optimizer.apply(create_batch_gradients(weights, i)))
    for i in range(STEP_COUNT):
        run_step(tf.constant(i))
    return [v.numpy() for v in (*weights, *optimizer.variables)]


def train_on_two_replicas(strategy, config_name, backend="fused", compile_function=tf.function):
    """Returns the weights and the optimizer's variables after training."""
    with strategy.scope():
        optimizer, weights = create_optimizer_and_weights(config_name, backend)

    def run_replica_step(i):
        replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply(create_shard_gradients(weights, i, replica_id))

    run_step = compile_function(lambda i: strategy.run(run_replica_step, (i,)))
    for i in range(STEP_COUNT):
        run_step(tf.constant(i))
    return [*weights, *optimizer.variables]
