"""Constructor arguments, and hyperparameters that change during training."""

import inspect
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from keras_opt._config.hyperparameters import _RemoteVersionedVector
from tests.support.assertions import assert_close
from tests.support.training import (
    MODES,
    allow_fallback,
    apply_gradients,
    compile_for_mode,
    create_gradients,
    create_optimizer,
    create_variables,
    read_values,
)

HYPERPARAMETER_CHANGES = [
    (
        "adamw",
        {"global_clipnorm": 9.0},
        {"weight_decay": 0.5, "global_clipnorm": 0.1, "epsilon": 0.1},
    ),
    (
        "adam",
        {"clipvalue": 2.0},
        {"beta_1": 0.5, "beta_2": 0.8, "clipvalue": 0.2, "learning_rate": 0.1},
    ),
    (
        "momentum",
        {"clipnorm": 9.0, "loss_scale_factor": 2.0},
        {"momentum": 0.3, "clipnorm": 1.0, "loss_scale_factor": 8.0},
    ),
    (
        "rmsprop_momentum",
        {"use_ema": True, "ema_overwrite_frequency": 50},
        {"rho": 0.7, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    ),
    (
        "nadam",
        {"gradient_accumulation_steps": 4},
        {"gradient_accumulation_steps": 2, "beta_1": 0.6},
    ),
    (
        "ftrl_regularized",
        {},
        {"l1_regularization_strength": 0.01, "learning_rate_power": -0.5, "beta": 2.0},
    ),
]


@allow_fallback
@pytest.mark.parametrize(
    ("config_name", "arguments", "changes"),
    HYPERPARAMETER_CHANGES,
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_assigned_hyperparameter_takes_effect_without_retracing(config_name, arguments, changes):
    def run_training(backend, mode):
        weights, optimizer = create_variables(), create_optimizer(config_name, backend, **arguments)
        optimizer.build(weights)
        run_step = compile_for_mode(
            mode, lambda grads: optimizer.apply([*map(optimizer.scale_loss, grads)], weights)
        )
        for i, grads in enumerate(create_gradients(weights, 10)):
            for name, value in changes.items() if i == 4 else ():
                setattr(optimizer, name, value)
            run_step(grads)
        assert mode == "eager" or run_step.experimental_get_tracing_count() == 1
        return read_values(weights)

    expected = run_training("stock", "eager")
    for backend, mode in [("fused", mode) for mode in MODES] + [("fallback", "graph")]:
        assert_close(run_training(backend, mode), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("momentum", 0.9),
        ("use_ema", True),
        ("gradient_accumulation_steps", 2),
        ("loss_scale_factor", 2.0),
        ("lazy", True),
        ("state_dtype", "int8"),
    ],
)
def test_toggling_state_or_loss_scale_after_traced_step_raises(name, value):
    weights, optimizer = create_variables(), create_optimizer("sgd")
    apply_gradients(optimizer, weights, create_gradients(weights, 1), "graph")
    config = optimizer.get_config()
    with pytest.raises(ValueError, match=name):
        setattr(optimizer, name, value)
    assert optimizer.get_config() == config


def test_clipping_can_be_enabled_before_first_step():
    weight, optimizer = tf.Variable([0.0, 0.0]), create_optimizer("sgd", learning_rate=1.0)
    optimizer.build([weight])
    optimizer.global_clipnorm = 1.0
    assert_close(apply_gradients(optimizer, [weight], [[tf.constant([3.0, 4.0])]]), [[-0.6, -0.8]])


@allow_fallback
@pytest.mark.parametrize(
    ("backend", "mode"), [*(("fused", m) for m in MODES), ("fallback", "graph")]
)
def test_weight_decay_schedule_uses_call_count(backend, mode):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.5, 0.25])
    weight = tf.Variable([1.0])
    optimizer = create_optimizer(
        "sgd", backend, learning_rate=1.0, weight_decay=schedule, gradient_accumulation_steps=2
    )
    assert_close(apply_gradients(optimizer, [weight], [[tf.zeros([1])]] * 4, mode), [[0.5 * 0.75]])


@pytest.mark.parametrize("variable_class", [tf.Variable, keras.Variable])
def test_hyperparameters_can_be_variables(variable_class):
    learning_rate = variable_class(1.0)
    weight_decay = variable_class(0.5)
    weight = tf.Variable([1.0])
    optimizer = keras_opt.SGD(learning_rate, weight_decay=weight_decay)
    run_step = tf.function(lambda: optimizer.apply([tf.zeros([1])], [weight]))
    run_step()
    learning_rate.assign(0.5)
    weight_decay.assign(0.25)
    run_step()
    assert weight.numpy().tolist() == [0.5 * 0.875]
    config = json.loads(json.dumps(optimizer.get_config()))
    assert (config["learning_rate"], config["weight_decay"]) == (0.5, 0.25)
    assert len(optimizer.variables) == 2


def test_numpy_and_integer_arguments_are_accepted():
    optimizer = keras_opt.SGD(
        1,
        np.float32(0.5),
        clipnorm=np.array(100),
        use_ema=True,
        ema_overwrite_frequency=np.int64(9),
    )
    optimizer = keras_opt.SGD.from_config(json.loads(json.dumps(optimizer.get_config())))
    weights = tf.Variable([1.0, 1.0]), tf.Variable(1.0), tf.Variable(tf.zeros([0, 3]))
    optimizer.apply((np.array([1.0, 2.0]), 1, np.zeros((0, 3))), weights)
    assert_close(weights, [[0, -1], 0, np.zeros((0, 3))])


def test_signature_lists_every_argument():
    stock_parameters = list(inspect.signature(keras.optimizers.AdamW).parameters)[:-1]
    added_parameters = ["nesterov", "epsilon_form", "skip_nonfinite", "lazy", "rowwise"]
    added_parameters += ["state_dtype", "master_weight_bits"]
    assert (
        list(inspect.signature(keras_opt.AdamW).parameters) == stock_parameters + added_parameters
    )
    assert keras_opt.AdamW(0.1, 0.2).weight_decay == 0.2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beta_1", 1.0),
        ("beta_2", -0.1),
        ("beta_2", float("nan")),
        ("epsilon", -1),
        ("clipnorm", -1.0),
        ("learning_rate", "fast"),
        ("weight_decay", [0.1]),
        ("epsilon_form", "torch"),
        ("state_dtype", "float16"),
        ("state_dtype", "int4"),
        ("gradient_accumulation_steps", 2.5),
        ("loss_scale_factor", 0),
        ("unknown_argument", 1),
    ],
)
def test_invalid_argument_error_names_argument(name, value):
    with pytest.raises(ValueError, match=name):
        keras_opt.Adam(**{name: value})


def test_learning_rate_assignment_copies_value():
    first, second, weight = create_optimizer("sgd"), create_optimizer("sgd"), tf.Variable(0.0)
    second.learning_rate = first.learning_rate
    second.learning_rate = 0.5

    @tf.function
    def run_step(learning_rate):
        second.learning_rate = learning_rate
        second.apply([1.0], [weight])

    run_step(tf.constant(2.0))
    second.learning_rate = tf.Variable(4.0)
    assert_close([first.learning_rate, second.learning_rate, weight], [0.01, 4, -2])


def test_traced_multi_optimizer_rejects_new_loss_scale_factor():
    optimizer = keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(create_optimizer("sgd")), 8.0
    )
    apply_gradients(optimizer, weights := create_variables(), create_gradients(weights, 1), "graph")
    with pytest.raises(ValueError, match="loss_scale_factor"):
        optimizer.loss_scale_factor = 2.0


@allow_fallback
@pytest.mark.parametrize("backend", ["fused", "fallback"])
@pytest.mark.parametrize("clip", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_zero_clip_variable_disables_clipping(backend, clip):
    optimizer = create_optimizer("sgd", backend, learning_rate=1.0, **{clip: tf.Variable(0.0)})
    assert_close(
        apply_gradients(optimizer, [tf.Variable(0.0)], [[tf.constant(3.0)]], "graph"), [-3]
    )


def test_remote_vector_has_fixed_shape_and_rejects_stale_trace():
    vector = _RemoteVersionedVector("settings", [1.0, 2.0])
    assert vector.variable.shape.is_fully_defined()
    read_vector = tf.function(vector.read)
    vector.assign([3.0, 4.0])
    assert read_vector().numpy().tolist() == [3.0, 4.0]
    vector.invalidate_reads()
    with pytest.raises(tf.errors.InvalidArgumentError, match="setting_changed"):
        read_vector()
    assert tf.function(vector.read)().numpy().tolist() == [3.0, 4.0]
