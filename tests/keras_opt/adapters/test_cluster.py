"""The adapters in jobs of several processes on the loopback interface."""

import signal

import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from examples.multi_worker import find_free_addresses
from tests.support import adapter_jobs
from tests.support.assertions import assert_close
from tests.support.clusters import run_collective_workers, start_tasks
from tests.support.sessions import create_loss, run_graph
from tests.support.subprocesses import TIMEOUT_SECONDS, wait_for_exit_code

v1 = tf.compat.v1
JOB_ARGUMENTS = "-m", adapter_jobs.__name__


@pytest.fixture(scope="module")
def cluster():
    """Two parameter servers and one worker, so that the steps run in a known order."""
    chief, worker, *servers = find_free_addresses(4)
    jobs = {"chief": [chief], "worker": [worker], "ps": servers}
    tasks = [("worker", 0), ("ps", 0), ("ps", 1)]
    with start_tasks(jobs, tasks, *JOB_ARGUMENTS, "server", TF_USE_LEGACY_KERAS="1") as processes:
        yield jobs
        assert [process.exitcode for process in processes] == [None] * 3


@pytest.fixture(scope="module")
def single_process_values():
    return adapter_jobs.run_fit(tf.distribute.get_strategy())[1]


def run_chief(cluster, *arguments):
    with start_tasks(
        cluster, [("chief", 0)], *JOB_ARGUMENTS, *arguments, TF_USE_LEGACY_KERAS="1"
    ) as (chief,):
        return wait_for_exit_code(chief)


def assert_resumed(path, expected):
    epochs, *values = np.load(path).values()
    assert epochs.tolist() == [2, 3]
    assert_close(values, expected)


def test_killed_workers_resume_to_weights_of_one_worker(tmp_path, single_process_values):
    for kill_at_epoch, exit_code in (2, -signal.SIGKILL), (-1, 0):
        arguments = *JOB_ARGUMENTS, "worker", tmp_path, kill_at_epoch
        assert run_collective_workers(*arguments, TF_USE_LEGACY_KERAS="1") == [exit_code] * 2
    for index in range(2):
        assert_resumed(tmp_path / f"task_{index}.npz", single_process_values)


def test_killed_coordinator_resumes_sharded_fit(cluster, tmp_path, single_process_values):
    assert run_chief(cluster, "coordinator", tmp_path, 2) == -signal.SIGKILL
    assert run_chief(cluster, "coordinator", tmp_path, -1) == 0
    assert_resumed(tmp_path / "task_0.npz", single_process_values)


def test_session_trains_variables_partitioned_over_servers(cluster):
    def run_training(device=None, partition_count=None, *session_arguments):
        with tf.Graph().as_default(), v1.device(device):
            global_step = v1.train.get_or_create_global_step()
            optimizer = keras_opt.as_v1_optimizer(keras_opt.Adam(0.1, global_clipnorm=0.1))
            train_op = optimizer.minimize(create_loss(partition_count), global_step)
            *shards, kernel = weights = v1.trainable_variables()
            for weight in weights:
                assert optimizer.get_slot(weight, "momentum").device == weight.device
            assert len({shard.device for shard in shards}) == (partition_count or 1)
            return run_graph(
                train_op, 4, [tf.concat(shards, 0), kernel, global_step], *session_arguments
            )

    setter = v1.train.replica_device_setter(2, worker_device="/job:worker/task:0")
    # Without the filters, the session would wait for the chief task, which is not running.
    config = v1.ConfigProto(
        device_filters=["/job:ps", "/job:worker"], operation_timeout_in_ms=TIMEOUT_SECONDS * 1000
    )
    actual = run_training(setter, 2, f"grpc://{cluster['worker'][0]}", config)
    assert_close(actual, run_training())


def test_remote_eager_client_trains(cluster):
    assert run_chief(cluster, "remote_client") == 0
