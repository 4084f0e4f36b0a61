import gc
import os

import pytest
import tensorflow as tf
from tensorflow.python.util import tf_stack

# The BFC allocator reports memory statistics. By default, TensorFlow uses it on a CPU only when
# oneDNN is enabled.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
# By default, this process would take the GPU memory that its subprocesses need.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# Two logical CPUs, for replicas and for models that span devices. This must precede the first op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def pytest_collection_finish():
    """Removes two overheads that are independent of the code under test."""
    # Otherwise every full collection traverses all modules and test items.
    gc.freeze()
    gc.set_threshold(50_000)
    # TensorFlow records the Python stack of every op that it traces, and pytest's stack is deep.
    # Only the "Detected at node" section of an error message uses it.
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack


@pytest.fixture(scope="session")
def mirrored_strategy():
    """Two such strategies in one process would collide on their collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
