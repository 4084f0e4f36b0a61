"""Checkpoints of an optimizer whose weights are the shards of a `ShardedVariable`."""

import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal
from tests.support.training import read_values


def create_checkpoint(shard_count):
    shards = [
        tf.Variable(tf.ones([6 // shard_count, 2]), name=f"table/part_{index}")
        for index in range(shard_count)
    ]
    optimizer = keras_opt.as_tf_keras_optimizer(keras_opt.Adam(0.1))
    optimizer.build(shards)
    table = tf.__internal__.distribute.ShardedVariable(shards)
    return tf.train.Checkpoint(table=table, optimizer=optimizer)


@pytest.fixture
def saved(tmp_path):
    checkpoint = create_checkpoint(2)
    shards = checkpoint.table.variables
    checkpoint.optimizer.apply_gradients([(x * (i + 1), x) for i, x in enumerate(shards)])
    return checkpoint, checkpoint.write(str(tmp_path / "checkpoint"))


def test_state_is_restored_and_weights_are_stored_once(saved):
    (checkpoint, path), restored = saved, create_checkpoint(2)
    restored.read(path).assert_consumed()
    assert_bitwise_equal(
        *(read_values([x.table, *x.optimizer.variables]) for x in (restored, checkpoint))
    )
    assert not any("_trainable_variables" in name for name, _ in tf.train.list_variables(path))


def test_other_shard_count_restores_weights_and_warns(saved):
    (checkpoint, path), restored = saved, create_checkpoint(3)
    with pytest.warns(UserWarning, match="table/part_0"):
        restored.read(path).expect_partial()
    np.testing.assert_array_equal(restored.table.numpy(), checkpoint.table.numpy())
    assert not np.any(read_values(restored.optimizer.variables[2:]))


def test_shards_are_classified_as_their_whole_variable():
    shards = [
        tf.Variable(tf.ones([4, 3]), name=f"{name}/part_{index}")
        for name in ("table/embeddings", "hidden/kernel", "head/kernel")
        for index in range(2)
    ]
    muon, adagrad = map(
        keras_opt.as_v1_optimizer, (keras_opt.Muon(), keras_opt.Adagrad(rowwise=True))
    )
    for optimizer in muon, adagrad:
        optimizer.build(shards)
    is_orthogonalized = [muon.get_slot(shard, "velocity") is None for shard in shards]
    assert is_orthogonalized == [False, False, True, True, False, False]
    sizes = [adagrad.get_slot(shard, "accumulator").shape.num_elements() for shard in shards]
    assert sizes == [4, 4, 12, 12, 12, 12]
