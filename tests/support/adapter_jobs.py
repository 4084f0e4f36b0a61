"""The tasks that adapters/test_cluster.py starts: `python -m MODULE JOB [ARGUMENT ...]`."""

import functools
import os
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import keras_opt

EPOCH_COUNT = 4


def create_optimizer():
    optimizer = keras_opt.AdamW(0.05, lazy=True, global_clipnorm=0.5, gradient_accumulation_steps=3)
    return keras_opt.LossScaleOptimizer(optimizer, dynamic_growth_steps=5)


def create_dataset():
    from tests.support.tf_keras_models import create_data

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return tf.data.Dataset.from_tensor_slices(create_data()).batch(8).repeat().with_options(options)


def run_fit(strategy, callbacks=()):
    """Returns the epochs that ran, the weights and the optimizer's counters."""
    # The servers start sooner without this import.
    from tests.support.tf_keras_models import create_model

    with strategy.scope():
        model = create_model()
        model.compile(keras_opt.as_tf_keras_optimizer(create_optimizer()), "mse")
    history = model.fit(
        create_dataset(), epochs=EPOCH_COUNT, steps_per_epoch=4, verbose=0, callbacks=callbacks
    )
    counters = model.optimizer.iterations, model.optimizer.loss_scale
    # Unlike `model.weights`, these attributes are whole variables and not shards.
    table, _, hidden, head = model.layers
    weights = table.embeddings, hidden.kernel, hidden.bias, head.kernel, head.bias
    return history.epoch, [x.numpy() for x in (*weights, *counters)]


def run_backed_up_fit(strategy, task_index, directory, kill_at_epoch):
    import tf_keras

    def kill_process(epoch, _):
        if epoch == int(kill_at_epoch):
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        tf_keras.callbacks.BackupAndRestore(str(Path(directory, "backup"))),
        tf_keras.callbacks.LambdaCallback(on_epoch_begin=kill_process),
    ]
    epochs, values = run_fit(strategy, callbacks)
    np.savez(Path(directory, f"task_{task_index}"), epochs, *values)


def run_worker(resolver, directory, kill_at_epoch):
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    run_backed_up_fit(strategy, resolver.task_id, directory, kill_at_epoch)


def run_coordinator(resolver, directory, kill_at_epoch):
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    run_backed_up_fit(strategy, 0, directory, kill_at_epoch)


def run_server(resolver):
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id).join()


def run_remote_client(resolver):
    """Trains with remote eager execution and no strategy, for each placement of the variables."""
    servers = tf.train.ClusterSpec({"ps": resolver.cluster_spec().job_tasks("ps")})
    tf.config.experimental_connect_to_cluster(servers)
    for optimizer_device, weight_device in [
        ("/job:localhost", "/job:localhost"),
        ("/job:localhost", "/job:ps/task:1"),
        ("/job:ps/task:0", "/job:localhost"),
        ("/job:ps/task:0", "/job:ps/task:1"),
    ]:
        with tf.device(optimizer_device):
            optimizer = keras_opt.SGD(1.0)
        with tf.device(weight_device):
            weight = tf.Variable([8.0])
        run_step = functools.partial(optimizer.apply, [np.ones(1, "float32")], [weight])
        run_traced_step = tf.function(run_step)
        run_step()
        run_traced_step()
        optimizer.learning_rate = 2.0
        # A remote call is asynchronous, and the end of this scope waits for it.
        with tf.experimental.async_scope(), tf.device("/job:ps/task:1"):
            run_traced_step()
        np.testing.assert_equal(weight.numpy(), [4.0])

    # A step that spans several tasks would overtake about one in thirty unawaited remote writes.
    with tf.device("/job:ps/task:0"):
        optimizer = keras_opt.SGD(1.0, momentum=0.5)
        optimizer.build([weight])

    @tf.function
    def step_from_one():
        weight.assign([1.0])
        optimizer.apply([np.ones(1, "float32")], [weight])
        return weight.read_value()

    for number in range(1, 60):
        optimizer.reset_state()
        optimizer.learning_rate = number
        np.testing.assert_equal(step_from_one().numpy(), [1 - number])
        optimizer.momentum = 1 / 2 ** (number % 3 + 1)
        np.testing.assert_equal(step_from_one().numpy(), [1 - number * (1 + optimizer.momentum)])
        optimizer.reset_state()
        np.testing.assert_equal(step_from_one().numpy(), [1 - number])
    optimizer.clipnorm = 0.5
    with pytest.raises(tf.errors.InvalidArgumentError, match="setting_changed"):
        step_from_one()


def exit_with_traceback(*exception_info):
    traceback.print_exception(*exception_info)
    os._exit(1)


if __name__ == "__main__":
    job = {
        "worker": run_worker,
        "coordinator": run_coordinator,
        "server": run_server,
        "remote_client": run_remote_client,
    }[sys.argv[1]]
    # After an exception, the threads of a coordinator would keep the process from exiting.
    sys.excepthook = exit_with_traceback
    job(tf.distribute.cluster_resolver.TFConfigClusterResolver(), *sys.argv[2:])
