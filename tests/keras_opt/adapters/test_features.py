"""Rules, options and callbacks that need more from an adapter than a call of the step."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.tf_keras_models import create_data, create_model, fit_model, train_model
from tests.support.training import read_values, record_kernels

v1 = tf.compat.v1
STEP_COUNT = 4

# The class, its arguments and the dtype of the weights.
CONFIGS = {
    "schedule_free": ("ScheduleFreeAdamW", {"warmup_steps": 2}, "float32"),
    "muon": ("Muon", {}, "float32"),
    "adafactor": ("Adafactor", {}, "float32"),
    "rowwise": ("Adagrad", {"rowwise": True}, "float32"),
    "lazy_rowwise": ("Adam", {"rowwise": True, "lazy": True}, "float32"),
    "moving_average": ("Adam", {"use_ema": True, "ema_momentum": 0.5}, "float32"),
    "24_bit_masters": ("Adam", {"master_weight_bits": 24, "use_ema": True}, "bfloat16"),
    "16_bit_masters": ("Adam", {"master_weight_bits": 16}, "bfloat16"),
}


def create_optimizer(config_name):
    name, arguments, _ = CONFIGS[config_name]
    return getattr(keras_opt, name)(0.05, **arguments)


def create_weights(config_name):
    rng, dtype = np.random.default_rng(0), CONFIGS[config_name][2]
    shapes = {
        "table/embeddings": (9, 4),
        "hidden/kernel": (4, 6),
        "hidden/bias": (6,),
        "head/kernel": (6, 2),
    }
    return [
        tf.Variable(tf.cast(rng.normal(size=shape), dtype), name=name)
        for name, shape in shapes.items()
    ]


def compute_loss(weights):
    """Is linear in the weights, so that no graph optimization changes a gradient's rounding."""
    table, *others = weights
    terms = [tf.cast(x, tf.float32) for x in (tf.gather(table, [1, 7, 1]), *others)]
    factors = [np.arange(x.shape.num_elements()).reshape(x.shape) ** 2 % 7 - 2.5 for x in terms]
    return tf.add_n([tf.reduce_sum(x * y) for x, y in zip(terms, factors, strict=True)])


def train_directly(config_name):
    weights, optimizer = create_weights(config_name), create_optimizer(config_name)
    for _ in range(STEP_COUNT):
        with tf.GradientTape() as tape:
            loss = compute_loss(weights)
        optimizer.apply(tape.gradient(loss, weights), weights)
    optimizer.finalize_variable_values(weights)
    return read_values(weights)


@pytest.mark.parametrize("config_name", CONFIGS)
def test_fit_resumed_from_checkpoint_matches_direct_use(config_name, tmp_path):
    class Model(tf_keras.Model):
        def train_step(self, _):
            self.optimizer.minimize(lambda: compute_loss(self.parameters), self.parameters)
            return {}

    for is_resumed in False, True:
        model, path = Model(), str(tmp_path / "checkpoint")
        model.parameters = create_weights(config_name)
        model.compile(keras_opt.as_tf_keras_optimizer(create_optimizer(config_name)))
        callbacks = []
        if is_resumed:
            model.load_weights(path)
        else:
            callbacks.append(tf_keras.callbacks.ModelCheckpoint(path, save_weights_only=True))
        with record_kernels() as kernel_names:
            model.fit(np.zeros(STEP_COUNT // 2), batch_size=1, verbose=0, callbacks=callbacks)
        assert "Apply" in kernel_names
    assert_close(read_values(model.parameters), train_directly(config_name), 1e-6)


@pytest.mark.parametrize("config_name", CONFIGS)
def test_session_resumed_from_saver_matches_direct_use(config_name, tmp_path):
    for is_resumed in False, True:
        with tf.Graph().as_default(), v1.Session() as session, record_kernels() as kernel_names:
            weights, path = create_weights(config_name), str(tmp_path / "model")
            optimizer = keras_opt.as_v1_optimizer(create_optimizer(config_name))
            train_op, saver = optimizer.minimize(compute_loss(weights)), v1.train.Saver()
            if is_resumed:
                saver.restore(session, path)
            else:
                session.run(v1.variables_initializer([*weights, *optimizer.variables()]))
            for _ in range(STEP_COUNT // 2):
                session.run(train_op)
            saver.save(session, path, write_meta_graph=False)
            session.run(optimizer.finalize_variable_values())
            actual = session.run(weights)
        assert "Apply" in kernel_names
    assert_close(actual, train_directly(config_name), 1e-6)


def test_weights_are_classified_by_their_tf_keras_names():
    def get_slot_shapes(optimizer):
        model = train_model(optimizer, jit_compile=True)
        return [tuple(variable.shape) for variable in model.optimizer.variables[2:]]

    # Only the hidden kernel is orthogonalized, and so has one slot.
    expected = [(40, 4), (40, 4), (8, 6), (6,), (6,), (6, 1), (6, 1), (1,), (1,)]
    assert sorted(get_slot_shapes(keras_opt.Muon())) == sorted(expected)
    table_shape, *others = get_slot_shapes(keras_opt.Adagrad(rowwise=True))
    assert (np.prod(table_shape), others) == (40, [(8, 6), (6,), (6, 1), (1,)])


def test_second_schedule_free_fit_continues_from_training_weights():
    model = train_model(keras_opt.ScheduleFreeAdamW(0.05))
    fit_model(model)
    expected = train_model(keras_opt.ScheduleFreeAdamW(0.05), epochs=2)
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.parametrize("config_name", ["schedule_free", "moving_average"])
def test_swap_callback_validates_on_final_weights(config_name):
    model = create_model()
    model.compile(create_optimizer(config_name), "mse")
    callbacks = [keras_opt.SwapEMAWeights()]
    history = fit_model(model, 2, validation_data=create_data(), callbacks=callbacks)
    expected = train_model(create_optimizer(config_name), epochs=2)
    assert_bitwise_equal(model.get_weights(), expected.get_weights())
    assert_close(history["val_loss"][-1:], [expected.evaluate(*create_data(), verbose=0)])


def test_step_monitor_logs_and_stops_training():
    model, monitor = create_model(), keras_opt.StepMonitor(patience=6)
    model.compile(keras_opt.SGD(skip_nonfinite=True), lambda _, prediction: prediction * np.nan)
    with pytest.warns(RuntimeWarning, match="skipped 6"):
        history = fit_model(model, 5, callbacks=[monitor])
    assert "skipped 6 steps in a row" in monitor.stop_reason
    assert history["skipped_steps"] == [4, 6]
