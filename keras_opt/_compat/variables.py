"""Uniform access to Keras variables, TensorFlow variables and distributed variables."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import keras
import tensorflow as tf
from tensorflow.python.distribute import ps_values, values
from tensorflow.python.ops import ref_variable

from tf_ops.step import SlotView

type Variable = keras.Variable | tf.Variable


def unwrap_variable(variable: Variable) -> tf.Variable:
    """Returns the `tf.Variable` inside a `keras.Variable`, ignoring any autocast scope."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def get_variable_key(variable: Variable) -> Hashable:
    """Returns a key shared by a `keras.Variable`, its `tf.Variable` and each replica's copy."""
    if isinstance(variable, ref_variable.RefVariable):
        raise TypeError(
            f"'{variable.name}' is a reference variable, which an optimizer cannot update. Create "
            "it with `use_resource=True`."
        )
    # The method does not use `self`, and a bound method would keep its optimizer alive.
    return keras.optimizers.Optimizer._var_key(None, variable)


def get_variable_path(variable: Variable) -> str:
    """Returns the path of a Keras variable, or the name of a TensorFlow variable."""
    return getattr(variable, "path", None) or variable.name


def is_overwritten_with_gradient(variable: Variable) -> bool:
    """Returns whether a step assigns the gradient to `variable` instead of applying a rule."""
    return getattr(variable, "overwrite_with_gradient", False)


def is_mirrored(variable: Variable) -> bool:
    """Returns whether each replica has its own copy of `variable`."""
    return isinstance(unwrap_variable(variable), values.DistributedVariable)


def get_replica_variable(variable: Variable) -> tf.Variable:
    """Returns this replica's copy of `variable`, which can be written without aggregation.

    Outside a replica context it is the copy on the current device, or else the first.
    """
    variable = unwrap_variable(variable)
    if isinstance(variable, SlotView):
        buffer = get_replica_variable(variable.buffer)
        is_local = buffer is variable.buffer
        return variable if is_local else SlotView(buffer, variable.offset, variable.spec)
    if isinstance(variable, values.DistributedVariable):
        # A TPU traces one function for all its replicas.
        return variable if ":TPU:" in variable.device else variable._get_on_device_or_primary()
    while isinstance(variable, ps_values.AggregatingVariable | ps_values.CachingVariable):
        variable = variable._v
    return variable


def assign_if(condition: tf.Tensor | None, variable: Variable, value: tf.Tensor | float) -> None:
    """Assigns to this replica's copy without a branch. A `condition` of `None` means true."""
    variable = get_replica_variable(variable)
    value = tf.cast(value, variable.dtype)
    if condition is not None:
        value = tf.where(condition, value, variable)
    variable.assign(value, read_value=False)


def initialize_locally(initializer: Callable[[], tf.Tensor]) -> AbstractContextManager[None]:
    """Returns a scope in which every worker initializes new variables with `initializer()`.

    `MultiWorkerMirroredStrategy` would otherwise broadcast the initial value, which it cannot do
    for bfloat16 or int8.
    """

    def create_variable(next_creator: Callable[..., tf.Variable], **kwargs: object) -> tf.Variable:
        return next_creator(**kwargs | {"initial_value": initializer})

    # The default priority is 100, so this creator runs after the strategy's.
    return tf.compat.v1.get_default_graph()._variable_creator_scope(create_variable, priority=50)
