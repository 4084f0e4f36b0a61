"""Queries and control flow for the current `tf.distribute` strategy."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context

from keras_opt._compat.variables import Variable, get_replica_variable, is_mirrored, unwrap_variable
from tf_ops.step import SlotView


def get_replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def is_in_replica_context() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


@contextlib.contextmanager
def enter_cross_replica_context() -> Iterator[None]:
    """Leaves the replica context, if any, without the synchronization of `merge_call`."""
    with contextlib.ExitStack() as stack:
        if is_in_replica_context():
            mode = distribute_lib._CrossReplicaThreadMode(tf.distribute.get_strategy())
            distribute_lib._push_per_thread_mode(mode)
            stack.callback(distribute_lib._pop_per_thread_mode)
        yield


def is_updating_replica(variable: Variable) -> bool:
    """Returns whether this replica writes `variable`. Only replica 0 writes a shared variable."""
    if get_replica_count() == 1 or not is_in_replica_context() or is_mirrored(variable):
        return True
    return tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group) == 0


def get_strategy(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    """Returns the strategy under which `optimizer` was constructed."""
    return optimizer._distribution_strategy


def get_strategy_scope(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[object]:
    """Returns the scope of the optimizer's strategy, or a no-op if a strategy is already active."""
    if tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return get_strategy(optimizer).scope()


def is_connected_to_cluster() -> bool:
    """Returns whether eager ops can run on remote devices, as under `ParameterServerStrategy`."""
    return context.context().get_server_def() is not None


def wait_for_remote_write(variable: Variable) -> None:
    """Blocks until the eager writes to `variable` have run, if it may be on a remote device.

    They are asynchronous there, and a function that spans several tasks can overtake them.
    """
    if tf.executing_eagerly() and is_connected_to_cluster():
        variable = get_replica_variable(variable)
        storage = variable.buffer if isinstance(variable, SlotView) else variable
        tf.raw_ops.VarIsInitializedOp(resource=storage.handle).numpy()


def assign_to_all_replicas(variable: Variable, value: object) -> None:
    """Assigns every copy of `variable` before any later step. `assign` may write only one copy."""
    variable = unwrap_variable(variable)
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    for copy in variable._values if is_distributed else [get_replica_variable(variable)]:
        copy.assign(value)
        wait_for_remote_write(copy)


def disable_partitioning() -> contextlib.AbstractContextManager[object]:
    """Returns a scope in which a `variable_partitioner` does not split new variables."""
    strategy = tf.distribute.get_strategy()
    if getattr(strategy.extended, "_variable_partitioner", None) is None:
        return contextlib.nullcontext()
    # The strategy never splits a scalar, or a variable that is colocated with another.
    return strategy.extended.colocate_vars_with(tf.Variable(0.0, trainable=False))


def run_if[T](condition: tf.Tensor, function: Callable[[T], None], argument: T) -> None:
    """Calls `function(argument)` if `condition` is true, which must be equal on all replicas.

    `function` may synchronize the replicas. A strategy that does so with `merge_call` cannot do it
    inside a replica's `tf.cond`, so in that case the branch moves to the cross-replica context.
    """
    if not is_in_replica_context() or tf.__internal__.distribute.strategy_supports_no_merge_call():
        tf.cond(condition, lambda: function(argument), lambda: None)
        return

    # Each replica runs in a new thread, which does not inherit the context variables.
    caller_context = contextvars.copy_context()

    def call_in_context(replica_argument: T) -> None:
        caller_context.copy().run(function, replica_argument)

    def branch(strategy: tf.distribute.Strategy, conditions: object, arguments: object) -> None:
        def call_on_replicas() -> None:
            strategy.extended.call_for_each_replica(call_in_context, args=(arguments,))

        tf.cond(strategy.experimental_local_results(conditions)[0], call_on_replicas, lambda: None)

    tf.distribute.get_replica_context().merge_call(branch, args=(condition, argument))


def get_writable_variable(variable: Variable) -> Variable:
    """Returns this replica's copy in a replica context, and otherwise `variable` itself."""
    return get_replica_variable(variable) if is_in_replica_context() else variable
