"""`reset_state` against a newly built optimizer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support import replicas
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import (
    CORRECTED_CONFIGS,
    OPTIMIZER_CONFIGS,
    apply_gradients,
    compile_for_mode,
    create_gradients,
    create_optimizer,
    create_variables,
    read_values,
    snapshot_state,
)

SHAPES = [(64, 80), (5,)]


def assert_reset_matches_new_optimizer(create, dtype="float32", mode="eager"):
    """Trains, resets and trains again, beside a new optimizer that starts at the reset."""
    weights, optimizer = create_variables(SHAPES, dtype), create()
    batches = create_gradients(weights, 3)
    run_step = compile_for_mode(mode, lambda gradients: optimizer.apply(gradients, weights))
    for gradients in batches:
        run_step(gradients)
    trace_count = mode != "eager" and run_step.experimental_get_tracing_count()
    new_weights = [keras.Variable(x.numpy(), dtype=x.dtype, name=x.name) for x in weights]
    new_optimizer = create()
    new_optimizer.build(new_weights)

    optimizer.reset_state()
    assert optimizer.grad_norm.numpy() == 0
    expected = snapshot_state(new_optimizer, new_weights)
    assert_bitwise_equal(snapshot_state(optimizer, weights), expected)
    for gradients in batches:
        run_step(gradients)
    apply_gradients(new_optimizer, new_weights, batches)
    expected = snapshot_state(new_optimizer, new_weights)
    assert_bitwise_equal(snapshot_state(optimizer, weights), expected)
    assert mode == "eager" or run_step.experimental_get_tracing_count() == trace_count


@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS | CORRECTED_CONFIGS)
def test_every_rule(config_name):
    assert_reset_matches_new_optimizer(lambda: create_optimizer(config_name))


@pytest.mark.parametrize(
    ("dtype", "mode", "arguments"),
    [
        ("float32", "graph", {"state_dtype": "int8"}),
        ("float64", "xla", {"gradient_accumulation_steps": 2}),
        ("bfloat16", "graph", {"state_dtype": "bfloat16", "use_ema": True}),
        ("float16", "eager", {"master_weight_bits": 24, "use_ema": True}),
        ("bfloat16", "eager", {"master_weight_bits": 16, "state_dtype": "int8"}),
    ],
    ids=str,
)
def test_each_kind_of_state(dtype, mode, arguments):
    assert_reset_matches_new_optimizer(
        lambda: create_optimizer("adagrad", **arguments), dtype, mode
    )


def create_rowwise_optimizer():
    optimizer = keras_opt.Adagrad(initial_accumulator_value=0.3, state_dtype="bfloat16")
    optimizer.set_weight_options(var_names="w0", rowwise=True)
    return optimizer


def create_muon_optimizer():
    optimizer = keras_opt.Muon(master_weight_bits=24)
    optimizer.set_weight_options(var_names="w0", orthogonalize=True, state_dtype="int8")
    return optimizer


@pytest.mark.filterwarnings("error:`reset_state` leaves")
@pytest.mark.parametrize(
    "create", [create_rowwise_optimizer, create_muon_optimizer, keras_opt.Adafactor]
)
def test_rules_and_slots_that_differ_between_weights(create):
    assert_reset_matches_new_optimizer(create, "bfloat16", "graph")


@pytest.mark.parametrize("has_members", [False, True])
def test_loss_scale_optimizer(has_members):
    def create():
        inner = create_optimizer("nadam")
        if has_members:
            members = keras.optimizers.OptimizerMap(inner, {"w1": create_optimizer("adam")})
            inner = keras.optimizers.MultiOptimizer(members)
        return keras_opt.LossScaleOptimizer(inner, 4.0, 2)

    assert_reset_matches_new_optimizer(create, "float16")


def test_hyperparameters_and_weights_keep_their_values():
    weights, optimizer = create_variables(), create_optimizer("adam", skip_nonfinite=True)
    batches = create_gradients(weights, 2)
    expected = apply_gradients(optimizer, weights, [batches[0], [x * np.nan for x in batches[1]]])
    optimizer.learning_rate, optimizer.beta_1 = 0.5, 0.25
    optimizer.reset_state()
    assert (optimizer.learning_rate.numpy(), optimizer.beta_1) == (0.5, 0.25)
    assert (optimizer.iterations.numpy(), optimizer.skipped_steps.numpy()) == (0, 0)
    assert_bitwise_equal(read_values(weights), expected)


def test_traced_call_resets_in_every_call():
    weights, optimizer = create_variables(SHAPES), create_optimizer("adagrad", state_dtype="int8")
    optimizer.build(weights)
    expected, reset_state = read_values(optimizer.variables), tf.function(optimizer.reset_state)
    for gradients in create_gradients(weights, 2):
        optimizer.apply(gradients)
        reset_state()
        assert_bitwise_equal(read_values(optimizer.variables), expected)


def test_state_of_a_subclass():
    class CountingAdam(keras_opt.Adam):
        def build(self, var_list):
            super().build(var_list)
            self.total = self.add_variable((), "ones", name="total")
            self.peak = self.add_variable_from_reference(var_list[0], "peak", "ones")
            self.opaque = keras.Variable(1.0, name="opaque")

    optimizer = CountingAdam()
    optimizer.build(create_variables([()]))
    variables = optimizer.total, optimizer.peak, optimizer.opaque
    for variable in variables:
        variable.assign(7.0)
    with pytest.warns(UserWarning, match="opaque' unchanged"):
        optimizer.reset_state()
    assert read_values(variables) == [1, 1, 7]


def test_every_replica_is_reset(mirrored_strategy):
    with mirrored_strategy.scope():
        optimizer, weights = replicas.create_optimizer_and_weights("lazy")
    expected = read_values(optimizer.variables)

    def run_replica_step():
        optimizer.apply(replicas.create_shard_gradients(weights, 0, 0))

    tf.function(lambda: mirrored_strategy.run(run_replica_step))()
    assert optimizer.iterations.numpy() == 1
    optimizer.reset_state()
    for index in 0, 1:
        copies = [
            mirrored_strategy.experimental_local_results(x.value) for x in optimizer.variables
        ]
        assert_bitwise_equal(read_values([x[index] for x in copies]), expected)


def test_wrapper_around_stock_optimizer_raises():
    with pytest.raises(TypeError, match="`reset_state` needs a fused"):
        keras_opt.LossScaleOptimizer(keras.optimizers.Adam()).reset_state()


def test_int8_state_is_reset_under_xla():
    weight, optimizer = keras.Variable("ones", (64, 64)), keras_opt.Adam(state_dtype="int8")
    optimizer.build([weight])
    expected = [x.numpy() for x in optimizer.variables]
    reset_state = tf.function(optimizer.reset_state, jit_compile=True)
    for _ in range(2):
        optimizer.apply([tf.ones((64, 64))], [weight])
        reset_state()
        assert_bitwise_equal([x.numpy() for x in optimizer.variables], expected)
