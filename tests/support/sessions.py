"""A small model in a `tf.compat.v1` graph."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def create_loss(partition_count=None):
    """Returns a loss that depends on some rows of a table, and on a dense kernel."""

    def initialize(shape, dtype, partition_info=None):
        first_row = 0 if partition_info is None else partition_info.var_offset[0]
        return np.sin(np.arange(21, dtype="f")).reshape(7, 3)[first_row : first_row + shape[0]]

    partitioner = partition_count and v1.fixed_size_partitioner(partition_count)
    table = v1.get_variable("table", [7, 3], initializer=initialize, partitioner=partitioner)
    kernel = v1.get_variable("kernel", [3, 3], initializer=initialize)
    rows = v1.nn.embedding_lookup(table, [0, 6, 3, 6], partition_strategy="div")
    return tf.reduce_mean((rows @ kernel - 1) ** 2)


def run_graph(train_op, step_count, fetches, target="", config=None):
    with v1.Session(target, config=config) as session:
        session.run(v1.global_variables_initializer())
        for _ in range(step_count):
            session.run(train_op)
        return session.run(fetches)
