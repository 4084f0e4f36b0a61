"""XLA-specific behavior of a step. Other test modules also run their features under XLA."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_close
from tests.support.subprocesses import create_environment
from tests.support.training import (
    apply_gradients,
    compile_for_mode,
    create_gradients,
    create_model,
    create_optimizer,
    create_variables,
    fit_model,
    read_values,
    record_kernels,
    snapshot_state,
)
from tf_ops.step import buckets


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_optimized_hlo_has_custom_call_and_no_variable_copies(state_dtype):
    model = keras.Sequential([keras.Input((71,)), keras.layers.Dense(93), keras.layers.Dense(67)])
    weights = model.trainable_variables
    optimizer = keras_opt.LossScaleOptimizer(
        create_optimizer("adamw", global_clipnorm=1.0, use_ema=True, state_dtype=state_dtype)
    )
    optimizer.build(weights)

    @tf.function(jit_compile=True)
    def run_step(x):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(model(x) ** 2))
        optimizer.apply(tape.gradient(loss, weights))

    hlo = run_step.experimental_get_compiler_ir(tf.ones([5, 71]))(stage="optimized_hlo")
    assert re.search(r'custom_call_target="keras_opt".*kernel = "Apply"', hlo)
    copied_shapes = set(re.findall(r"= \w+\[([\d,]*)\]\S* copy\(", hlo))
    variable_shapes = {
        ",".join(map(str, v.shape)) for v in [*weights, *optimizer.variables] if v.shape.rank
    }
    assert {"71,93", "67"} <= variable_shapes
    assert not copied_shapes & variable_shapes


@pytest.mark.parametrize("clipping", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_bucketed_update_matches_graph_mode(clipping, monkeypatch):
    monkeypatch.setattr(buckets, "MAX_VARIABLES_IN_XLA", 64)

    def run_training(mode):
        weights = create_variables([(1 + i % 5,) for i in range(70)])
        optimizer = create_optimizer("nadam", use_ema=True, **{clipping: 0.5})
        with record_kernels() as kernel_names:
            apply_gradients(optimizer, weights, create_gradients(weights, 3), mode)
        return kernel_names.count("Apply"), [
            *snapshot_state(optimizer, weights),
            optimizer.grad_norm,
        ]

    (xla_call_count, actual) = run_training("xla")
    (graph_call_count, expected) = run_training("graph")
    assert xla_call_count == 2 * graph_call_count > 0
    assert_close(actual, expected, 1e-6)


def test_gradients_of_unknown_shape_are_applied():
    weights = [tf.Variable([1.0, 1.0]), tf.Variable([[1.0], [1.0]])]
    optimizer = create_optimizer("sgd", learning_rate=1.0)
    specs = [tf.TensorSpec(None), tf.TensorSpec(None), tf.TensorSpec(None, tf.int64)]

    @tf.function(jit_compile=True, input_signature=specs)
    def run_step(dense, rows, indices):
        optimizer.apply([dense, tf.IndexedSlices(rows, indices)], weights)

    run_step([1.0, 2.0], [[1.0]] * 3, [1, 1, 1])
    run_step([0.0, 0.0], np.zeros((0, 1)), np.zeros(0, int))
    assert_close(weights, [[0, -1], [[1], [-2]]])


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradient_of_dynamic_length_matches_eager(lazy):
    def run_training(mode):
        (table,) = create_variables([(6, 2)])
        optimizer = create_optimizer("adam", lazy=lazy, global_clipnorm=1.0)

        def run_step(indices):
            with tf.GradientTape() as tape:
                valid_indices = tf.boolean_mask(indices, indices >= 0)
                loss = tf.reduce_sum(tf.gather(table.value, valid_indices) ** 2)
            optimizer.apply(tape.gradient(loss, [table.value]), [table])

        run_step = compile_for_mode(mode, run_step)
        # Row 0 has momentum after the first step, so a padding index of 0 would update it.
        for indices in [0, 3, 0, 2], [-1, 5, -1, 5], [-1, -1, -1, -1], [4, -1, 1, -1]:
            run_step(tf.constant(indices))
        return snapshot_state(optimizer, [table])

    assert_close(run_training("xla"), run_training("eager"), 1e-6)


def test_function_traced_outside_xla_raises_with_instructions():
    weights, optimizer = create_variables(), create_optimizer("adam")
    (grads,) = create_gradients(weights, 1)
    inner = tf.function(lambda grads: optimizer.apply(grads, weights))
    inner(grads)
    with pytest.raises(tf.errors.InvalidArgumentError, match="set_jit_compile_on_the_tf"):
        tf.function(lambda grads: inner(grads), jit_compile=True)(grads)
    assert int(optimizer.iterations) == 1


def test_auto_clustering_preserves_order_of_reads_and_updates():
    environment = create_environment(
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit --tf_xla_min_cluster_size=1"
    )
    subprocess.run(
        [sys.executable, "-m", "tests.support.auto_clustering"],
        env=environment,
        check=True,
    )


def test_fit_with_every_option_matches_graph_mode():
    def run_training(jit_compile):
        model = create_model()
        model.layers[0].kernel.constraint = keras.constraints.MaxNorm(0.5)
        inner = create_optimizer(
            "adamw", global_clipnorm=0.5, use_ema=True, gradient_accumulation_steps=2
        )
        inner.set_weight_options(
            var_names="head",
            l2=0.1,
            learning_rate_scale=keras.optimizers.schedules.CosineDecay(1.0, 9),
        )
        model.compile(
            keras_opt.LossScaleOptimizer(inner, 4.0, 3),
            "mse",
            jit_compile=jit_compile,
            steps_per_execution=3,
        )
        fit_model(model, 3)
        return read_values([*model.weights, *model.optimizer.variables])

    assert_close(run_training(True), run_training(False))
