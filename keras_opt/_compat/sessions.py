"""Variables in a `tf.compat.v1` graph, which a session initializes and a `Saver` saves by name."""

import contextlib
import re
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf


def is_building_session_graph() -> bool:
    """Returns whether new variables belong to a graph that only a session can run."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


@contextlib.contextmanager
def use_integer_dimensions() -> Iterator[None]:
    """Makes the dimensions of a shape integers, which `disable_v2_behavior` turns into objects."""
    if isinstance(tf.TensorShape([1])[0], int):
        yield
        return
    tf.compat.v1.enable_v2_tensorshape()
    try:
        yield
    finally:
        tf.compat.v1.disable_v2_tensorshape()


def remove_from_global_variables(variable: tf.Variable) -> None:
    """Hides `variable` from the default initializer and `Saver` of the current graph."""
    with tf.init_scope():
        collection = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    collection[:] = [x for x in collection if x is not variable]


def is_in_current_graph(variable: tf.Variable) -> bool:
    """Returns whether `variable` was created in the outermost graph, or eagerly if it has none."""
    with tf.init_scope():
        if tf.executing_eagerly() or not variable._in_graph_mode:
            return tf.executing_eagerly() != variable._in_graph_mode
        return variable.graph is tf.compat.v1.get_default_graph()


def use_name_scope(scope: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which new variables are in the absolute name scope `scope`."""

    def create_variable(next_creator: Callable[..., tf.Variable], **kwargs: object) -> tf.Variable:
        # Keras numbers unnamed variables throughout the process.
        kwargs["name"] = re.sub(
            r"^variable_\d+$", "variable", str(kwargs.get("name") or "variable")
        )
        with tf.compat.v1.name_scope(f"{scope}/"):
            return next_creator(**kwargs)

    return tf.variable_creator_scope(create_variable)


def move_to_name_scope(variable: keras.Variable, scope: str) -> None:
    """Replaces the storage of a scalar that no op reads yet with a new variable in `scope`."""
    old = variable._value
    remove_from_global_variables(old)
    with tf.init_scope(), tf.device(old.device), use_name_scope(scope):
        variable._initialize(lambda: tf.identity(old.initial_value))


def set_saved_name(variable: tf.Variable, name: str, weight: tf.Variable) -> None:
    """Makes a `Saver` store `variable`, unless it is a scalar, as `name` below that of `weight`.

    If `weight` is a partition, state of its shape is stored as the same slice of one whole tensor.
    """
    if not (shape := variable.shape.as_list()):
        return
    prefix, full_shape, offset = weight.name.partition(":")[0], shape, [0] * len(shape)
    partition = weight._get_save_slice_info()
    # The blocks of int8 state are not aligned with the elements of the weight.
    if partition is not None and shape == weight.shape and variable.dtype != tf.int8:
        prefix, full_shape, offset = partition.full_name, partition.full_shape, partition.var_offset
    info = tf.Variable.SaveSliceInfo(f"{prefix}/{name}", full_shape, offset, shape)
    variable._set_save_slice_info(info)
