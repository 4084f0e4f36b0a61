"""Training through `as_tf_keras_optimizer`, compared with the optimizers of `tf_keras`."""

import importlib.util

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keras_opt
from keras_opt import as_tf_keras_optimizer
from tests.support import training
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.tf_keras_models import create_data, create_model, fit_model, train_model
from tests.support.training import MODES, compile_for_mode, read_values, record_kernels

LossScaleOptimizer = tf_keras.mixed_precision.LossScaleOptimizer


@pytest.mark.parametrize("mode", MODES)
def test_fit_matches_tf_keras(mode):
    arguments = {"learning_rate": 0.05, "weight_decay": 0.1, "global_clipnorm": 0.5}
    with record_kernels() as kernel_names:
        model = train_model(
            as_tf_keras_optimizer(keras_opt.AdamW(**arguments)),
            run_eagerly=mode == "eager",
            jit_compile=mode == "xla",
        )
    assert "Apply" in kernel_names
    expected = train_model(tf_keras.optimizers.AdamW(**arguments))
    assert_close(model.get_weights(), expected.get_weights(), 1e-4)
    assert model.optimizer.iterations.numpy() == 4


@pytest.mark.parametrize("config_name", training.OPTIMIZER_CONFIGS)
def test_every_rule_matches_direct_use(config_name):
    def run_training(adapt):
        weights = [variable.value for variable in training.create_variables()]
        optimizer = adapt(training.create_optimizer(config_name))
        for gradients in training.create_gradients(weights, 2):
            optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return read_values([*weights, *optimizer.variables])

    assert_bitwise_equal(run_training(as_tf_keras_optimizer), run_training(lambda x: x))


def test_compile_adapts_fused_optimizer():
    optimizer = keras_opt.SGD(0.1)
    model = train_model(optimizer)
    assert model.optimizer.fused_optimizer is optimizer
    assert_close(model.get_weights(), train_model(tf_keras.optimizers.SGD(0.1)).get_weights())


def test_lazy_update_leaves_other_rows_unchanged():
    model, (x, y) = create_model(), create_data()
    model.compile(as_tf_keras_optimizer(keras_opt.Adam(0.1, lazy=True)), "mse")
    model.train_on_batch(x[:8], y[:8])
    before = model.get_weights()[0]
    model.train_on_batch(x[8:16], y[8:16])
    changed_rows = np.flatnonzero((model.get_weights()[0] != before).any(1))
    assert changed_rows.tolist() == sorted(x[8:16].flat)


def test_minimize_accepts_callables_and_tapes():
    weight, optimizer = tf.Variable(4.0), as_tf_keras_optimizer(keras_opt.SGD(0.25))
    optimizer.minimize(lambda: weight**2, lambda: [weight])
    with tf.GradientTape() as tape:
        loss = weight**2
    optimizer.minimize(loss, [weight], tape=tape)
    assert weight.numpy() == 1
    with pytest.raises(ValueError, match="`tape` is required"):
        optimizer.minimize(loss, [weight])


def test_learning_rate_callbacks_match_tf_keras():
    def run_training(optimizer):
        callbacks = [
            tf_keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            tf_keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9),
        ]
        model = train_model(optimizer, epochs=3, callbacks=callbacks)
        return [*model.get_weights(), model.history.history["lr"]]

    actual = run_training(as_tf_keras_optimizer(keras_opt.SGD(0.1)))
    assert_close(actual, run_training(tf_keras.optimizers.SGD(0.1)))
    assert actual[-1][-1] == pytest.approx(0.1 * 0.9**3 * 0.5)


def test_tf_keras_schedule_matches_tf_keras_and_is_logged(tmp_path):
    schedule = tf_keras.optimizers.schedules.CosineDecay(0.1, 6)
    callback = tf_keras.callbacks.TensorBoard(str(tmp_path), write_graph=False)
    model = train_model(as_tf_keras_optimizer(keras_opt.SGD(schedule)), callbacks=[callback])
    assert_close(model.get_weights(), train_model(tf_keras.optimizers.SGD(schedule)).get_weights())
    logged = callback._collect_learning_rate({})["learning_rate"]
    assert_close([model.optimizer.lr, logged], [schedule(4)] * 2)


def test_attributes_and_options_are_those_of_fused_optimizer():
    optimizer = keras_opt.SGD(1.0, weight_decay=0.5)
    adapter = as_tf_keras_optimizer(optimizer)
    weights = [tf.Variable(8.0, name=name) for name in ("kernel", "bias")]
    adapter.exclude_from_weight_decay(var_names=["bias"])
    adapter.set_weight_options(var_names="bias", learning_rate_scale=4.0)
    run_step = tf.function(lambda: adapter.apply_gradients([(1.0, w) for w in weights]))
    run_step()
    assert_close(weights, [3, 4])
    adapter.weight_decay, adapter.lr = 0.0, 0.5
    run_step()
    assert_close([*weights, adapter.grad_norm], [2.5, 2, 2**0.5])
    assert (optimizer.weight_decay, optimizer.learning_rate.numpy()) == (0, 0.5)


def test_assigned_iterations_variable_counts_steps():
    global_step, adapter = tf.Variable(7, dtype=tf.int64), as_tf_keras_optimizer(keras_opt.Adam())
    with pytest.raises(ValueError, match="`iterations` must be an int64 scalar"):
        adapter.iterations = 7
    adapter.iterations = global_step
    assert adapter.apply_gradients([(1.0, tf.Variable(1.0))]) is global_step
    assert global_step.numpy() == 8
    with pytest.raises(RuntimeError, match="after the optimizer is built"):
        adapter.iterations = global_step


def test_fit_ends_with_moving_averages():
    optimizer = keras_opt.SGD(0.1, use_ema=True, ema_momentum=0.5)
    weights = []
    callback = tf_keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: weights.append(callback.model.get_weights()[-1])
    )
    model = train_model(as_tf_keras_optimizer(optimizer), callbacks=[callback])
    assert_close(model.get_weights()[-1:], [np.dot([1, 1, 2, 4], weights) / 8])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_mixed_float16_uses_fused_loss_scale(jit_compile):
    optimizer = as_tf_keras_optimizer(keras_opt.Adam(0.01))
    with record_kernels() as kernel_names:
        model = train_model(optimizer, "mixed_float16", jit_compile=jit_compile)
    assert "Measure" in kernel_names
    assert isinstance(model.optimizer, LossScaleOptimizer)
    assert isinstance(model.optimizer.fused_optimizer, keras_opt.LossScaleOptimizer)
    expected = train_model(tf_keras.optimizers.Adam(0.01), "mixed_float16")
    assert model.optimizer.loss_scale == expected.optimizer.loss_scale
    assert_close(model.get_weights(), expected.get_weights(), 2e-2)


@training.allow_fallback
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("backend", ["fused", "fallback"])
def test_manual_loss_scaling_matches_tf_keras(backend, mode):
    def run_training(inner):
        weight, history = tf.Variable([1.0, 2.0]), []
        optimizer = LossScaleOptimizer(inner, initial_scale=8, dynamic_growth_steps=2)

        def run_step(factor):
            with tf.GradientTape() as tape:
                loss = optimizer.get_scaled_loss(factor * tf.reduce_sum(weight**2))
            gradients = optimizer.get_unscaled_gradients(tape.gradient(loss, [weight]))
            optimizer.apply_gradients([(gradients[0], weight)])

        run_step = compile_for_mode(mode, run_step)
        for factor in 1.0, np.inf, 1.0, 1.0, 1.0:
            run_step(tf.constant(factor))
            history += read_values([weight, optimizer.loss_scale, optimizer.dynamic_counter])
        return history

    actual = run_training(as_tf_keras_optimizer(training.create_optimizer("sgd", backend)))
    assert_close(actual, run_training(tf_keras.optimizers.SGD(0.01)))


def test_static_loss_scales_cancel():
    expected = train_model(tf_keras.optimizers.SGD(0.1)).get_weights()
    adapter = as_tf_keras_optimizer(keras_opt.SGD(0.1))
    wrapper = LossScaleOptimizer(adapter, dynamic=False, initial_scale=64)
    assert_close(train_model(wrapper).get_weights(), expected)
    adapter = as_tf_keras_optimizer(keras_opt.SGD(0.1, loss_scale_factor=64.0))
    assert_close(train_model(adapter).get_weights(), expected)

    weight, adapter = tf.Variable(3.0), as_tf_keras_optimizer(keras_opt.SGD(1, loss_scale_factor=4))
    pairs = adapter.compute_gradients(lambda: weight**2, [weight])
    adapter.apply_gradients(pairs)
    assert_close([pairs[0][0], weight], [6, -3])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_mirrored_fit_matches_one_replica(mirrored_strategy, policy):
    with mirrored_strategy.scope():
        model = create_model(policy)
        model.compile(as_tf_keras_optimizer(keras_opt.SGD(0.1, 0.9, global_clipnorm=0.5)), "mse")
    fit_model(model)
    expected = train_model(keras_opt.SGD(0.1, 0.9, global_clipnorm=0.5), policy)
    assert_close(model.get_weights(), expected.get_weights(), 1e-5 if policy == "float32" else 1e-2)
    for weight in model.weights:
        assert_bitwise_equal(*([x.numpy()] for x in weight.values))


class OverridesApply(keras_opt.SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply([2 * gradient for gradient in grads], trainable_variables)


@pytest.mark.parametrize(
    ("create_optimizer", "arguments"),
    [
        (lambda: keras_opt.SGD(1.0), {"skip_gradients_aggregation": True}),
        (lambda: keras_opt.SGD(1.0), {"experimental_aggregate_gradients": False}),
        (
            lambda: keras_opt.LossScaleOptimizer(OverridesApply(0.5)),
            {"skip_gradients_aggregation": True},
        ),
    ],
)
def test_aggregation_can_be_skipped(mirrored_strategy, create_optimizer, arguments):
    with mirrored_strategy.scope():
        weight, adapter = tf.Variable(0.0), as_tf_keras_optimizer(create_optimizer())

    def run_step():
        pairs = adapter.aggregate_gradients([(tf.constant(3.0), weight)])
        adapter.apply_gradients(pairs, **arguments)

    tf.function(lambda: mirrored_strategy.run(run_step))()
    assert_close(weight.values, [-6, -6])


def test_optimizer_from_outside_strategy_scope_is_rejected(mirrored_strategy):
    with mirrored_strategy.scope():
        weight = tf.Variable(0.0, name="kernel")
    with pytest.raises(ValueError, match=r"'kernel:0' is mirrored.*strategy\.scope"):
        as_tf_keras_optimizer(keras_opt.Adam()).build([weight])


@pytest.mark.parametrize("adapt", [as_tf_keras_optimizer, keras_opt.as_v1_optimizer])
@pytest.mark.parametrize("value", ["adam", keras_opt.Adam, keras.optimizers.SGD()], ids=type)
def test_other_objects_are_rejected(adapt, value):
    with pytest.raises(TypeError, match="`optimizer` must be a keras_opt optimizer"):
        adapt(value)


def test_error_without_tf_keras_names_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match="pip install tf-keras"):
        as_tf_keras_optimizer(keras_opt.Adam())
