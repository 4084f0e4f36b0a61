"""Training through `as_v1_optimizer`, compared with the optimizers of `tf.compat.v1.train`."""

import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from keras_opt import as_v1_optimizer
from tests.support import training
from tests.support.assertions import assert_close
from tests.support.sessions import create_loss, run_graph
from tests.support.subprocesses import run_python
from tests.support.training import read_values, record_kernels

v1 = tf.compat.v1


def test_minimize_matches_v1_adam_with_tensor_learning_rate():
    def run_training(create_optimizer):
        with tf.Graph().as_default():
            global_step = v1.train.get_or_create_global_step()
            rate = v1.train.exponential_decay(0.1, global_step, 2, 0.5)
            train_op = create_optimizer(rate).minimize(create_loss(), global_step)
            assert isinstance(train_op, tf.Operation)
            assert v1.get_collection(v1.GraphKeys.TRAIN_OP) == [train_op]
            return run_graph(train_op, 5, [*v1.trainable_variables(), global_step])

    with record_kernels() as kernel_names:
        actual = run_training(lambda rate: as_v1_optimizer(keras_opt.Adam(rate, epsilon=1e-8)))
    assert kernel_names.count("Apply") == 1
    assert actual[-1] == 5
    assert_close(actual, run_training(v1.train.AdamOptimizer), 1e-4)


@training.allow_fallback
@pytest.mark.parametrize(
    ("config_name", "backend", "arguments"),
    [
        *((name, "fused", {}) for name in training.OPTIMIZER_CONFIGS),
        ("adam", "fused", {"gradient_accumulation_steps": 2, "use_ema": True, "clipnorm": 0.1}),
        ("nadam", "fallback", {"gradient_accumulation_steps": 2, "weight_decay": 0.5}),
    ],
)
def test_session_matches_eager_steps(config_name, backend, arguments):
    def create_step(adapt):
        weights = [
            tf.Variable(np.linspace(-1, 2, 6, dtype="f").reshape(2, 3), name="kernel"),
            tf.Variable([1.0, -2.0], name="bias", constraint=lambda x: tf.maximum(x, -1.5)),
        ]
        optimizer = adapt(training.create_optimizer(config_name, backend, **arguments))
        return weights, lambda: optimizer.apply_gradients([(w * 2 + 1, w) for w in weights])

    with tf.Graph().as_default():
        weights, create_train_op = create_step(as_v1_optimizer)
        actual = run_graph(create_train_op(), 4, weights)
    weights, run_step = create_step(lambda optimizer: optimizer)
    for _ in range(4):
        run_step()
    assert_close(actual, read_values(weights))


def test_hyperparameters_can_be_placeholders_and_variables():
    with tf.Graph().as_default(), v1.Session() as session:
        weight, decay = tf.Variable(8.0), v1.placeholder_with_default(0.0, [])
        rate = tf.Variable(1.0, trainable=False, name="learning_rate")
        optimizer = as_v1_optimizer(keras_opt.SGD(rate, weight_decay=decay))
        train_op = optimizer.minimize(2 * weight)
        session.run(v1.global_variables_initializer())
        session.run(train_op)
        session.run(rate.assign(0.5))
        session.run(train_op, {decay: 1.0})
        assert session.run(weight) == 2


@pytest.mark.parametrize("assigns_before_adapting", [False, True])
@pytest.mark.parametrize("convert", [float, lambda x: v1.placeholder_with_default(x, [])])
def test_assignments_before_minimize_apply(convert, assigns_before_adapting):
    with tf.Graph().as_default():
        weight, optimizer = tf.Variable(8.0), keras_opt.SGD(1.0)
        adapter = None if assigns_before_adapting else as_v1_optimizer(optimizer)
        optimizer.learning_rate, optimizer.weight_decay = convert(0.5), convert(1.0)
        train_op = (adapter or as_v1_optimizer(optimizer)).minimize(2 * weight)
        assert run_graph(train_op, 1, weight) == 3
        assert not any("learning_rate" in variable.name for variable in v1.global_variables())


def train_from_checkpoint(directory, last_step, partition_count=None, learning_rate=0.1):
    with tf.Graph().as_default():
        global_step = v1.train.get_or_create_global_step()
        inner = keras_opt.Nadam(learning_rate, gradient_accumulation_steps=2, use_ema=True)
        optimizer = as_v1_optimizer(keras_opt.LossScaleOptimizer(inner, dynamic_growth_steps=3))
        train_op = optimizer.minimize(create_loss(partition_count), global_step)
        with v1.train.MonitoredTrainingSession(
            checkpoint_dir=str(directory),
            hooks=[v1.train.StopAtStepHook(last_step=last_step)],
            save_summaries_steps=None,
            log_step_count_steps=None,
        ) as session:
            while not session.should_stop():
                session.run(train_op)
    reader = tf.train.load_checkpoint(str(directory))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def test_monitored_session_resumes_with_other_partition_count(tmp_path):
    expected = train_from_checkpoint(tmp_path / "uninterrupted", 7)
    train_from_checkpoint(tmp_path / "resumed", 3, partition_count=2)
    actual = train_from_checkpoint(tmp_path / "resumed", 7, partition_count=3)
    assert actual.keys() == expected.keys()
    assert actual["table/keras_opt/Nadam/momentum"].shape == (7, 3)
    assert actual["keras_opt/Nadam/dynamic_scale"] == 2.0**17
    assert_close([actual[name] for name in expected], list(expected.values()))


def test_restore_keeps_hyperparameters_of_program(tmp_path):
    def run_training(learning_rate, weight_decay, restores):
        with tf.Graph().as_default(), v1.Session() as session:
            weight = tf.Variable(8.0, name="weight")
            optimizer = as_v1_optimizer(keras_opt.SGD(learning_rate, weight_decay=weight_decay))
            train_op, saver = optimizer.minimize(2 * weight), v1.train.Saver()
            if restores:
                saver.restore(session, str(tmp_path / "model"))
            else:
                session.run(v1.global_variables_initializer())
            session.run(train_op)
            saver.save(session, str(tmp_path / "model"))
            return session.run(weight)

    assert run_training(1.0, 0.0, restores=False) == 6
    assert run_training(0.5, 1.0, restores=True) == 2


def test_overflow_skips_update_and_advances_global_step():
    with tf.Graph().as_default(), v1.Session() as session:
        weight, factor = tf.Variable(1.0), v1.placeholder(tf.float32, [])
        global_step = v1.train.get_or_create_global_step()
        wrapper = keras_opt.LossScaleOptimizer(keras_opt.SGD(1.0), initial_scale=1024.0)
        loss = tf.cast(tf.cast(weight, tf.float16) * tf.cast(factor, tf.float16), tf.float32)
        train_op = as_v1_optimizer(wrapper).minimize(loss, global_step)
        session.run(v1.global_variables_initializer())
        history = []
        for _ in range(2):
            # The scaled gradient exceeds the range of float16 in the first step only.
            session.run(train_op, {factor: 64.0})
            history.append(session.run([weight, wrapper.dynamic_scale.value, global_step]))
    assert history == [[1, 512, 1], [-63, 512, 2]]


def test_variables_initialize_state_and_finalize_assigns_averages():
    with tf.Graph().as_default(), v1.Session() as session:
        weight = tf.Variable(tf.constant(0, tf.bfloat16), name="weight")
        optimizer = as_v1_optimizer(keras_opt.SGD(1.0, 0.5, use_ema=True, ema_momentum=0.5))
        train_op = optimizer.minimize(-tf.cast(weight, tf.float32))
        session.run(v1.variables_initializer([weight, *optimizer.variables()]))
        assert not session.run(v1.report_uninitialized_variables()).size
        session.run(train_op)
        session.run(train_op)
        assert optimizer.get_slot_names() == ["average", "average_master", "master", "momentum"]
        assert session.run([weight, optimizer.get_slot(weight, "momentum")]) == [2.5, 1.5]
        session.run(optimizer.finalize_variable_values())
        assert session.run(weight) == 1.75


def test_two_optimizers_have_separate_saved_state(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        weight = tf.Variable(1.0, name="weight")
        first, second = (as_v1_optimizer(keras_opt.Adam()).minimize(weight) for _ in range(2))
        session.run(v1.global_variables_initializer())
        for train_op in first, second, second:
            session.run(train_op)
        path = v1.train.Saver().save(session, str(tmp_path / "model"))
    names = [f"keras_opt/{name}/iteration" for name in ("Adam", "Adam_1")]
    assert [tf.train.load_variable(path, name) for name in names] == [1, 2]


def test_train_op_runs_in_each_iteration_of_while_loop():
    with tf.Graph().as_default():
        weight, optimizer = tf.Variable(16.0), as_v1_optimizer(keras_opt.SGD(0.25))
        optimizer.build([weight])

        def run_iteration(index):
            with tf.control_dependencies([optimizer.minimize(lambda: weight**2, None, [weight])]):
                return index + 1

        loop = tf.while_loop(lambda index: index < 3, run_iteration, [0], parallel_iterations=1)
        assert run_graph(loop, 1, weight) == 2


@pytest.mark.parametrize("mode", training.MODES[:2])
def test_mirrored_replicas_sum_gradients(mirrored_strategy, mode):
    with mirrored_strategy.scope():
        weight, optimizer = tf.Variable(0.0), as_v1_optimizer(keras_opt.SGD(1.0))
        global_step = tf.Variable(0, trainable=False)

    def run_step():
        optimizer.apply_gradients([(tf.constant(3.0), weight)], global_step)

    training.compile_for_mode(mode, lambda: mirrored_strategy.run(run_step))()
    assert_close([*weight.values, *global_step.values], [-6, -6, 1, 1])


def test_invalid_graphs_are_rejected():
    optimizer = keras_opt.Adam()
    with tf.Graph().as_default():
        with pytest.raises(ValueError, match="constructed outside the current graph"):
            as_v1_optimizer(optimizer)
        adapter = as_v1_optimizer(keras_opt.Adam())
        with pytest.raises(TypeError, match="use_resource=True"):
            adapter.minimize(2 * v1.Variable(1.0, use_resource=False))
        with pytest.raises(ValueError, match=r"No gradients provided .*kernel"):
            adapter.apply_gradients([(None, tf.Variable(1.0, name="kernel"))])
        with pytest.raises(ValueError, match="`learning_rate`"):
            keras_opt.Adam(v1.placeholder(tf.float32, [2]))
    with tf.Graph().as_default(), pytest.raises(ValueError, match="outside the current graph"):
        adapter.minimize(2 * tf.Variable(1.0))


def test_disabled_v2_behavior_gives_same_results():
    run_python("-m", "tests.support.v1_behavior_job")


def test_int8_state_in_session_matches_eager_steps():
    def create_step(adapt):
        weight = tf.Variable(np.linspace(-1, 2, 4096, dtype="f").reshape(64, 64))
        optimizer = adapt(keras_opt.Adam(state_dtype="int8"))
        return weight, lambda: optimizer.apply_gradients([(weight * 2 + 1, weight)])

    with tf.Graph().as_default():
        weight, create_train_op = create_step(as_v1_optimizer)
        actual = run_graph(create_train_op(), 3, [weight])
        assert any(x.dtype.base_dtype == tf.int8 for x in v1.global_variables())
    weight, run_step = create_step(lambda optimizer: optimizer)
    for _ in range(3):
        run_step()
    assert_close(actual, [weight.numpy()])
