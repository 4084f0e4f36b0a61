"""The rule of `ScheduleFreeAdamW` against float64 NumPy, with each feature of the step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests import cuda_emulator
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.schedule_free import ReferenceOptimizer, run_reference
from tests.support.training import (
    MODES,
    allow_fallback,
    apply_gradients,
    compile_for_mode,
    create_fallback_subclass,
    create_gradients,
    create_variables,
    read_values,
    record_kernels,
    snapshot_state,
)

pytestmark = allow_fallback
both_backends = pytest.mark.parametrize("backend", ["fused", "fallback"])
ARGUMENTS = {"beta_1": 0.8, "beta_2": 0.95, "warmup_steps": 3, "weight_decay": 0.5}


def create_optimizer(backend="fused", **arguments):
    cls = keras_opt.ScheduleFreeAdamW
    cls = create_fallback_subclass(cls) if backend == "fallback" else cls
    return cls(**{"learning_rate": 0.01, **arguments})


def assert_matches_reference(optimizer, weights, references, tolerance=1e-6):
    def read_weights():
        return read_values(map(optimizer.master_weight, weights))

    def assert_weights_equal(name):
        for actual, reference in zip(read_weights(), references, strict=True):
            np.testing.assert_allclose(actual, getattr(reference, name), tolerance, tolerance)

    assert_weights_equal("y")
    optimizer.finalize_variable_values(weights)
    assert_weights_equal("x")


@both_backends
@pytest.mark.parametrize("mode", MODES)
def test_rule_matches_reference(mode, backend):
    weights, optimizer = create_variables(), create_optimizer(backend, **ARGUMENTS)
    batches = create_gradients(weights, 8)
    references = run_reference(weights, batches, **ARGUMENTS)
    with record_kernels() as kernel_names:
        apply_gradients(optimizer, weights, batches, mode)
    assert ("Apply" in kernel_names) == (backend == "fused")
    iterates = [x for x in optimizer.variables if x.name.endswith("momentum")]
    assert_close(read_values(iterates), [np.float32(x.z) for x in references])
    assert_matches_reference(optimizer, weights, references)


@both_backends
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-13), ("float16", 1e-6), ("bfloat16", 1e-6)]
)
def test_other_dtypes_match_reference(dtype, tolerance, backend):
    weights, optimizer = create_variables(dtype=dtype), create_optimizer(backend, **ARGUMENTS)
    batches = create_gradients(weights, 6)
    references = run_reference(weights, batches, **ARGUMENTS)
    apply_gradients(optimizer, weights, batches)
    assert_matches_reference(optimizer, weights, references, tolerance)


@both_backends
@pytest.mark.parametrize("arguments", [{}, {"beta_1": 1.0}, {"warmup_steps": 2.5}], ids=str)
def test_assigned_learning_rates_weight_the_average(arguments, backend):
    weights, optimizer = create_variables(), create_optimizer(backend, **arguments)
    references = run_reference(weights, [], **arguments)
    run_step = tf.function(lambda gradients: optimizer.apply(gradients, weights))
    for rate, gradients in zip(
        [0, 0, 0.5, 0, 0.125, 0.25], create_gradients(weights, 6), strict=True
    ):
        optimizer.learning_rate = rate
        run_step(gradients)
        for reference, gradient in zip(references, gradients, strict=True):
            reference.learning_rate = rate
            reference.update(gradient)
    assert_matches_reference(optimizer, weights, references)


@both_backends
def test_accumulation_clipping_and_skipped_steps_match_reference(backend):
    weights = create_variables()
    inner = create_optimizer(backend, gradient_accumulation_steps=2, clipvalue=0.5, **ARGUMENTS)
    optimizer = keras_opt.LossScaleOptimizer(inner, initial_scale=1.0, min_scale=1.0)
    batches = create_gradients(weights, 8)
    means = [
        [np.clip((a + b) / 2, -0.5, 0.5) for a, b in zip(*batches[i : i + 2], strict=True)]
        for i in range(0, 8, 2)
    ]
    references = run_reference(weights, means, **ARGUMENTS)
    batches.insert(3, [gradient * np.nan for gradient in batches[0]])
    apply_gradients(optimizer, weights, batches, "graph")
    assert_matches_reference(optimizer, weights, references)


@both_backends
def test_per_weight_options_match_reference(backend):
    weights, optimizer = create_variables(), create_optimizer(backend, **ARGUMENTS)
    optimizer.exclude_from_weight_decay(weights[:1])
    optimizer.set_weight_options(weights[1:2], weight_decay=2.0, learning_rate_scale=0.25)
    optimizer.set_weight_options(weights[2:3], coupled_decay=3.0)
    optimizer.set_weight_options(weights[3:], learning_rate_scale=0.0)
    references, frozen_value = run_reference(weights, [], **ARGUMENTS), weights[3].numpy()
    references[0].weight_decay, references[1].weight_decay = 0.0, 2.0
    batches = create_gradients(weights, 6)
    for gradients in batches:
        references[0].update(gradients[0])
        references[1].update(gradients[1], scale=0.25)
        references[2].update(gradients[2] + 3.0 * references[2].y)
    apply_gradients(optimizer, weights, batches)
    assert_matches_reference(optimizer, weights, references)
    assert_bitwise_equal([weights[3].numpy()], [frozen_value])


@pytest.mark.parametrize(
    ("backend", "lazy"), [("fused", False), ("fused", True), ("fallback", False)]
)
def test_sparse_gradients_match_reference(backend, lazy):
    (table,), rng = create_variables([(30, 4)]), np.random.default_rng(0)
    optimizer = create_optimizer(backend, lazy=lazy, **ARGUMENTS)
    reference = ReferenceOptimizer(table.numpy(), **ARGUMENTS)
    for _ in range(6):
        indices, rows = rng.integers(30, size=8), rng.normal(size=(8, 4)).astype("float32")
        optimizer.apply([tf.IndexedSlices(tf.constant(rows), tf.constant(indices))], [table])
        dense = np.zeros((30, 4))
        np.add.at(dense, indices, rows)
        reference.update(dense, mask=np.isin(np.arange(30), indices)[:, None] | (not lazy))
    assert_matches_reference(optimizer, [table], [reference])


@both_backends
def test_weights_assigned_after_build_are_the_starting_point(backend):
    weights, optimizer = create_variables(), create_optimizer(backend)
    optimizer.build(weights)
    for weight, pretrained in zip(weights, create_variables(seed=5), strict=True):
        weight.assign(pretrained)
    batches = create_gradients(weights, 3)
    references = run_reference(weights, batches)
    apply_gradients(optimizer, weights, batches)
    assert_matches_reference(optimizer, weights, references)


@both_backends
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("restores", [False, True])
def test_custom_loop_continues_from_the_averages(restores, mode, backend):
    weights, optimizer = create_variables(), create_optimizer(backend, **ARGUMENTS)
    batches = create_gradients(weights, 6)
    references = run_reference(weights, batches, **ARGUMENTS)
    run_step = compile_for_mode(mode, lambda gradients: optimizer.apply(gradients, weights))
    finalize = compile_for_mode(mode, lambda: optimizer.finalize_variable_values(weights))
    restore = compile_for_mode(mode, optimizer.restore_training_weights)
    for index, gradients in enumerate(batches):
        run_step(gradients)
        if index in (1, 3):
            training_values = read_values(weights)
            finalize(), finalize()
            if restores:
                restore(), restore()
                assert_close(read_values(weights), training_values)
    assert_matches_reference(optimizer, weights, references)


@both_backends
def test_constraint_keeps_the_average_at_an_active_bound(backend):
    weight = keras.Variable([0.05, 0.05], name="w")
    weight.constraint = keras.constraints.NonNeg()
    optimizer = create_optimizer(backend, learning_rate=0.1)
    apply_gradients(optimizer, [weight], [[tf.constant([1.0, -1.0])]] * 20, "graph")
    optimizer.finalize_variable_values([weight])
    np.testing.assert_allclose(weight.numpy(), [0, 0.05 + 0.1 * 10.5], atol=1e-5)


@both_backends
def test_moving_average_replaces_the_rule_average(backend):
    weights = create_variables([(7,)])
    optimizer = create_optimizer(backend, use_ema=True, ema_momentum=0.5)
    reference, average = ReferenceOptimizer(weights[0].numpy()), None
    for gradients in create_gradients(weights, 4):
        optimizer.apply(gradients, weights)
        reference.update(gradients[0])
        average = reference.y if average is None else (average + reference.y) / 2
    optimizer.finalize_variable_values(weights)
    np.testing.assert_allclose(weights[0].numpy(), average, 1e-6)


@both_backends
def test_zero_gradient_and_epsilon_leave_the_weights(backend):
    weights = create_variables()
    expected = read_values(weights)
    zeros = [tf.zeros(weight.shape) for weight in weights]
    actual = apply_gradients(create_optimizer(backend, epsilon=0), weights, [zeros] * 2)
    assert_bitwise_equal(actual, expected)


def test_skipped_step_keeps_the_averages():
    weights, optimizer = create_variables(), create_optimizer(skip_nonfinite=True)
    batches = create_gradients(weights, 3)
    apply_gradients(optimizer, weights, batches)
    optimizer.finalize_variable_values(weights)
    expected = snapshot_state(optimizer, weights)
    optimizer.apply([gradient * np.inf for gradient in batches[0]], weights)
    assert_bitwise_equal(snapshot_state(optimizer, weights), expected)


def test_fuse_continues_the_stock_average():
    # Stock Keras trains on the average itself, which is the rule with `beta_1=1`.
    weights = create_variables()
    batches = create_gradients(weights, 6)
    references = run_reference(weights, batches)
    stock = keras.optimizers.ScheduleFreeAdamW(0.01)
    apply_gradients(stock, weights, batches[:3])
    optimizer = keras_opt.fuse(stock)
    apply_gradients(optimizer, weights, batches[3:5])
    optimizer.finalize_variable_values(weights)
    actual = apply_gradients(keras_opt.unfuse(optimizer), weights, batches[5:])
    assert_close(actual, [np.float32(reference.x) for reference in references])


@pytest.mark.parametrize(
    "arguments", [{"beta_1": 0}, {"warmup_steps": -1}, {"state_dtype": "bfloat16"}], ids=str
)
def test_invalid_argument_is_named(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` must be"):
        create_optimizer(**arguments)


@pytest.mark.parametrize(
    ("dtype", "mode"), [("float32", "xla"), ("float64", "eager"), ("bfloat16", "graph")]
)
def test_emulated_cuda_kernels_match_reference(dtype, mode):
    with tf.device("CPU"):
        weights, optimizer = create_variables(dtype=dtype), create_optimizer(**ARGUMENTS)
        batches = create_gradients(weights, 4)
        references = run_reference(weights, batches, **ARGUMENTS)
        with cuda_emulator.run_on_emulator():
            apply_gradients(optimizer, weights, batches[:2], mode)
            optimizer.finalize_variable_values(weights)
            apply_gradients(optimizer, weights, batches[2:], mode)
        assert_matches_reference(optimizer, weights, references)


@both_backends
def test_every_replica_matches_reference(backend, mirrored_strategy):
    with mirrored_strategy.scope():
        weights = create_variables(dtype=["float32", "float16"] * 2)
        optimizer = create_optimizer(backend, **ARGUMENTS)
    batches = create_gradients(weights, 6)
    # Each of the two replicas passes the same gradients, and the step takes their sum.
    references = run_reference(weights, [[2 * g for g in x] for x in batches], **ARGUMENTS)
    run_step = tf.function(lambda x: mirrored_strategy.run(optimizer.apply, (x, weights)))
    for index, gradients in enumerate(batches):
        run_step(gradients)
        if index % 2:
            optimizer.finalize_variable_values(weights)
        if index == 1:
            optimizer.restore_training_weights()
    for weight, reference in zip(weights, references, strict=True):
        copies = read_values(mirrored_strategy.experimental_local_results(weight.value))
        assert_bitwise_equal(copies[:1], copies[1:])
        assert_close([optimizer.master_weight(weight)], [reference.x])


@pytest.mark.parametrize(("bits", "tolerance"), [(24, 1e-4), (16, 1e-2)])
def test_smaller_masters_follow_reference(bits, tolerance):
    weights = create_variables([(4000,)], "bfloat16")
    optimizer = create_optimizer(master_weight_bits=bits)
    batches = [[tf.ones([4000], tf.bfloat16)]] * 20
    (reference,) = run_reference(weights, batches)
    apply_gradients(optimizer, weights, batches)
    optimizer.finalize_variable_values(weights)
    # The average moves by 0.105, in steps that are mostly below the spacing of bfloat16.
    error = optimizer.master_weight(weights[0]).numpy() - reference.x
    assert np.abs(error).mean() < tolerance
    assert abs(error.mean()) < tolerance / 10
