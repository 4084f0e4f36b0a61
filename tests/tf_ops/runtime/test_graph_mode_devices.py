"""Building a `tf.compat.v1` graph with the ops or an optimizer does not create the devices."""

from tests.support.subprocesses import run_python

# Devices are created once in a process, so this runs in a new one. CPU:1 acts as a GPU whose
# libraries load.
PROGRAM = """
import numpy as np
import tensorflow as tf

import keras_opt
import tf_ops
from tf_ops._runtime import cuda

cuda.list_gpus = lambda: ["CPU:1"]
cuda._check_libraries = lambda: None

with tf.Graph().as_default() as graph:
    weight = tf.Variable([[3.0, 4.0]])
    gradient = tf.IndexedSlices(tf_ops.clip_by_norm(weight, 1.0), tf.constant([0]))
    update = tf_ops.apply_gradient_descent(weight, 1.0, gradient)

    bias = tf.Variable([6.0, 8.0])
    optimizer = keras_opt.SGD(1.0, global_clipnorm=1.0)
    optimizer.apply([tf.constant([3.0, 4.0])], [bias])
    _, optimizer_update = (op for op in graph.get_operations() if op.type == "KerasOptApply")
    initializer = tf.compat.v1.global_variables_initializer()

# This raises RuntimeError if the devices exist.
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

with tf.compat.v1.Session(graph=graph) as session:
    session.run(initializer)
    session.run(update)
    np.testing.assert_allclose(session.run(weight), [[2.4, 3.2]], rtol=1e-6)
    session.run(optimizer_update)
    np.testing.assert_allclose(session.run(bias), [5.4, 7.2], rtol=1e-6)

print(cuda.get_unavailable_reason())
"""


def test_self_test_is_postponed_until_eager_execution():
    output = run_python("-c", PROGRAM)
    assert output.strip() == "the self-test did not run on CPU:1"
