"""CUDA test cases that cover each update rule, state dtype, traversal mode and reduction layout."""

from functools import partial

import numpy as np
import tensorflow as tf

import keras_opt
import tf_ops
from tests.support.clip_reference import call_with_gradients, random_normal
from tests.support.training import (
    apply_gradients,
    create_gradients,
    create_optimizer,
    create_variables,
    snapshot_state,
)

# The first and last tensors are empty. The others have full and partial vectors, blocks and chunks.
SHAPES = [(0,), (), (3,), (4, 65), (257,), (8192,), (3, 5, 1101), (2, 0)]
# Table shapes whose rows are shorter than a block, cross a block boundary, or span several blocks.
TABLE_SHAPES = [(700, 3), (40, 100), (37, 1), (23, 601), (21, 768), (5, 0)]


def run_dense_steps(
    config_name,
    dtype="float32",
    mode="eager",
    use_loss_scale=False,
    weight_options=None,
    **arguments,
):
    weights = create_variables(SHAPES, dtype)
    optimizer = create_optimizer(config_name, **arguments)
    optimizer.set_weight_options(**weight_options or {})
    optimizer.set_weight_options(weights[2:4], l2=0.1, learning_rate_scale=0.5)
    optimizer.set_weight_options(weights[4:5], learning_rate_scale=0.0)
    batches = create_gradients(weights, 4)
    if use_loss_scale:
        optimizer = keras_opt.LossScaleOptimizer(optimizer, initial_scale=4.0)
        batches[1][5] *= np.inf
    apply_gradients(optimizer, weights, batches, mode)
    if mode == "eager":
        # Weights without a gradient still have their moving averages and accumulators updated.
        apply_gradients(optimizer, weights[:3], [batches[0][:3]] * 2)
    return [*snapshot_state(optimizer, weights), optimizer.grad_norm.numpy()]


def create_indexed_slices(shape, rng, index_count=30, dtype="float32"):
    indices = tf.constant(
        rng.integers(shape[0], size=index_count), rng.choice(["int32", "int64"]).item()
    )
    return tf.IndexedSlices(tf.cast(rng.normal(size=(index_count, *shape[1:])), dtype), indices)


def run_sparse_steps(config_name, dtype="float32", mode="eager", weight_options=None, **arguments):
    weights, rng = create_variables(TABLE_SHAPES, dtype), np.random.default_rng(0)
    optimizer = create_optimizer(config_name, **arguments)
    optimizer.set_weight_options(**weight_options or {})
    for index_count in (30, 0, 9, 30) if mode == "eager" else (30,):
        apply_gradients(
            optimizer,
            weights,
            [[create_indexed_slices(s, rng, index_count, dtype) for s in TABLE_SHAPES]],
            mode,
        )
    return [*snapshot_state(optimizer, weights), optimizer.grad_norm.numpy()]


RULE_CASE_NAMES = [
    "amsgrad",
    "nesterov",
    "rmsprop_momentum",
    "adagrad",
    "adadelta",
    "adamax",
    "nadam",
]
RULE_CASE_NAMES += ["lion", "ftrl_regularized", "schedule_free"]


def run_update_backward():
    def compute_update(w, m, v, g, rate):
        w, m, v = tf_ops.adam_update(w, m, v * v, 0.5, 0.6, rate, 0.7, 0.8, 0.1, g)
        return tf.stack([tf_ops.gradient_descent_update(w, rate, g), m, v])

    values = random_normal([7, 9001], tf.float32)
    inputs = [*tf.unstack(values[:4]), tf.constant(0.1, tf.float64)]
    return call_with_gradients(compute_update, inputs, values[4:])


ROWWISE = {"rowwise": True}
STEP_CASES = {
    **{config_name: partial(run_dense_steps, config_name) for config_name in RULE_CASE_NAMES},
    "lamb": partial(run_dense_steps, "lamb", clipnorm=3.0),
    "recipe": partial(run_dense_steps, "adamw", use_loss_scale=True, global_clipnorm=1.0),
    "recipe in XLA": partial(
        run_dense_steps, "adamw", mode="xla", use_loss_scale=True, global_clipnorm=1.0
    ),
    "float64": partial(run_dense_steps, "lamb", "float64"),
    "accumulated and averaged float16": partial(
        run_dense_steps,
        "adam",
        "float16",
        clipvalue=1.0,
        gradient_accumulation_steps=2,
        use_ema=True,
        ema_overwrite_frequency=2,
    ),
    "bfloat16": partial(run_dense_steps, "adamw", "bfloat16", state_dtype="bfloat16"),
    "mixed dtypes": partial(run_dense_steps, "adam", ["float32", "float64"] * 4, mode="graph"),
    "int8": partial(run_dense_steps, "amsgrad", state_dtype="int8"),
    "24 bits with an average": partial(
        run_dense_steps, "adam", "float16", master_weight_bits=24, use_ema=True
    ),
    "16 bits with int8 state": partial(
        run_dense_steps,
        "adamw",
        "bfloat16",
        master_weight_bits=16,
        state_dtype="int8",
        global_clipnorm=1.0,
    ),
    "lazy 24 bits": partial(run_sparse_steps, "adam", "bfloat16", lazy=True, master_weight_bits=24),
    "sparse": partial(run_sparse_steps, "adam"),
    "lazy": partial(run_sparse_steps, "adam", lazy=True, global_clipnorm=1.0),
    "lazy in XLA": partial(run_sparse_steps, "adam", mode="xla", lazy=True),
    "lazy int8 with an average": partial(
        run_sparse_steps, "adam", "bfloat16", lazy=True, state_dtype="int8", use_ema=True
    ),
    "row-wise": partial(run_sparse_steps, "adagrad", weight_options=ROWWISE),
    "row-wise dense": partial(
        run_dense_steps, "amsgrad", use_loss_scale=True, weight_options=ROWWISE, state_dtype="int8"
    ),
    "row-wise sparse": partial(
        run_sparse_steps, "adamw", "bfloat16", weight_options=ROWWISE | {"l2": 0.1}
    ),
    "row-wise lazy and accumulated": partial(
        run_sparse_steps,
        "adam",
        "float64",
        weight_options=ROWWISE,
        lazy=True,
        gradient_accumulation_steps=2,
    ),
    "update backward": run_update_backward,
    "lazy and accumulated": partial(
        run_sparse_steps, "momentum", lazy=True, gradient_accumulation_steps=2, clipnorm=1.0
    ),
}


def run_clip_by_norm(shape, axes, clip_norm_shape=(), dtype=tf.float32, scale=1.0):
    x, grad = random_normal(shape, dtype) * scale, random_normal(shape, dtype, seed=1)
    reduced_size = np.prod([shape[axis] for axis in axes])
    clip_norm = (
        (0.9 + 0.1 * abs(random_normal(clip_norm_shape, seed=2))) * np.sqrt(reduced_size) * scale
    )
    return call_with_gradients(
        lambda x, clip_norm: tf_ops.clip_by_norm(x, clip_norm, axes), [x, clip_norm], grad
    )


def run_clip_by_global_norm(pass_use_norm=False, dtypes=(tf.float32, tf.float64)):
    xs = [random_normal(s, dtypes[i % len(dtypes)]) for i, s in enumerate([*SHAPES, (40_000,)])]
    norm_arguments = [tf.constant(2.0, tf.float64), *[tf.constant(7.0, tf.float64)] * pass_use_norm]
    with tf.GradientTape() as tape:
        tape.watch(xs + norm_arguments)
        clipped, norm = tf_ops.clip_by_global_norm(xs, *norm_arguments)
        loss = tf.add_n([tf.reduce_sum(tf.cast(x, tf.float64) ** 3) for x in [*clipped, norm]])
        loss += tf.cast(tf_ops.global_norm(xs), tf.float64)
    return [*clipped, norm, *tape.gradient(loss, xs + norm_arguments)]


def run_per_example_clip():
    xs = [random_normal((5, 300), tf.float32), random_normal((5, 2, 2), tf.float32)]
    clipped, norms = tf.vectorized_map(lambda xs: tf_ops.clip_by_global_norm(xs, 17.0), xs)
    return [*clipped, norms]


def run_clip_by_value(shape, low_shape, high_shape, dtype=tf.float32):
    bounds = (
        -abs(random_normal(low_shape, dtype, seed=2)),
        abs(random_normal(high_shape, dtype, seed=3)),
    )
    inputs = [random_normal(shape, dtype), *bounds]
    return call_with_gradients(tf_ops.clip_by_value, inputs, random_normal(shape, dtype, seed=1))


CLIP_CASES = {
    "all axes": partial(run_clip_by_norm, (3, 7001), [0, 1]),
    "long rows": partial(run_clip_by_norm, (3, 20_001), [1]),
    "short rows": partial(run_clip_by_norm, (1001, 3), [1], (1001, 1)),
    "long columns": partial(run_clip_by_norm, (9001, 3), [0]),
    "many columns": partial(run_clip_by_norm, (600, 70), [0], (600, 1)),
    "middle axis": partial(run_clip_by_norm, (4, 50, 9), [1], (9,)),
    "outer axes": partial(run_clip_by_norm, (6, 5, 7, 3), [0, 2], (6, 1, 1, 3)),
    "no elements": partial(run_clip_by_norm, (0, 4), [0], (4,)),
    "large float64": partial(run_clip_by_norm, (9, 300), [1], (), tf.float64, 1e200),
    "small float64": partial(run_clip_by_norm, (9, 300), [1], (), tf.float64, 1e-200),
    "global": run_clip_by_global_norm,
    "use_norm": partial(run_clip_by_global_norm, pass_use_norm=True),
    "per example": run_per_example_clip,
    "scalar bounds": partial(run_clip_by_value, (20_001,), (), ()),
    "broadcast bounds": partial(run_clip_by_value, (31, 9, 8), (31, 1, 8), (9, 1)),
    "float16 bounds": partial(run_clip_by_value, (31, 9), (9,), (), tf.float16),
}
