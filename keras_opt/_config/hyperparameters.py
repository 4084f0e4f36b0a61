"""Evaluates hyperparameters, so that a traced step sees values that are assigned later."""

import abc
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from keras_opt._compat.distribute import (
    assign_to_all_replicas,
    disable_partitioning,
    get_writable_variable,
    is_connected_to_cluster,
)
from keras_opt._compat.sessions import is_building_session_graph, remove_from_global_variables
from keras_opt._compat.variables import Variable, get_replica_variable
from keras_opt._config.constraints import Hyperparameter, is_dynamic
from tf_ops.step import Number, Operand, as_float64, pack_vector

# Hyperparameters by name, as the user assigned them.
type HyperparameterSources = Mapping[str, Hyperparameter | None]

# The name of the op is the only part of its error message that can state the cause.
_STALE_TRACE_OP_NAME = (
    "an_optimizer_setting_changed_after_this_step_was_traced"
    "--call_model.compile_or_create_a_new_tf.function"
)


def as_float64_scalar(value: object) -> tf.Tensor:
    """Converts a value with one element, of any shape, to a float64 scalar."""
    tensor = as_float64(value)
    return tensor if tensor.shape.rank == 0 else tf.reshape(tensor, [])


def evaluate_hyperparameter(source: object, call_count: tf.Tensor | Variable | None) -> tf.Tensor:
    """Returns the current value of a variable, schedule or callable as a float64 scalar."""
    if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        source = source(call_count)
    elif callable(source):
        source = source()
    return as_float64_scalar(source)


class HostArray:
    """A float64 array that Python writes and a traced step reads, backed by a variable.

    In a session's graph, a step reads a constant instead. Python cannot write a variable there, and
    a `Saver` would replace the program's values with those of the checkpoint.
    """

    def __init__(
        self, name: str, values: npt.ArrayLike, shape: Sequence[int | None] | None = None
    ) -> None:
        self._values = np.asarray(values, np.float64)
        # Whether a traced function writes the variable, which may then differ from `_values`.
        self._has_traced_writer = False
        self._is_constant = is_building_session_graph()
        with tf.init_scope(), disable_partitioning():
            stored = self._get_stored_values()
            self.variable = tf.Variable(stored, trainable=False, name=name, shape=shape)
        if self._is_constant:
            remove_from_global_variables(self.variable)

    def assign(self, values: npt.ArrayLike, mask: npt.ArrayLike | None = None) -> None:
        """Stores `values`.

        Args:
            values: The new value of every element.
            mask: The elements that the user assigned. If it is given inside a `tf.function`, each
                call of that function writes those elements, in order with its steps.
        """
        array = np.asarray(values, np.float64)
        is_changed = not np.array_equal(array, self._values)
        self._values = array
        if mask is not None and tf.inside_function() and not self._is_constant:
            self._has_traced_writer = True
            indices = np.argwhere(mask)
            stored = get_replica_variable(self.variable).value()
            stored = tf.tensor_scatter_nd_update(stored, indices, array[tuple(indices.T)])
            get_writable_variable(self.variable).assign(stored)
        elif is_changed or self._has_traced_writer:
            self._write_values()

    def read(self) -> tf.Tensor:
        return self.read_stored_values()

    def read_stored_values(self) -> tf.Tensor:
        if self._is_constant:
            return tf.constant(self._get_stored_values())
        return get_replica_variable(self.variable).value()

    def _get_stored_values(self) -> np.ndarray:
        return self._values

    def _write_values(self) -> None:
        if self._is_constant:
            return
        with tf.init_scope():
            assign_to_all_replicas(self.variable, self._get_stored_values())


class _VersionedVector(HostArray, abc.ABC):
    """A vector whose traced reads raise after `invalidate_reads`. Its variable holds a version."""

    def __init__(
        self, name: str, values: npt.ArrayLike, shape: Sequence[int | None] | None = None
    ) -> None:
        self._version = 0
        super().__init__(name, values, shape)

    def invalidate_reads(self) -> None:
        self._version += 1
        self._write_values()

    def read(self) -> tf.Tensor:
        return self._remove_version(self.read_stored_values())

    @abc.abstractmethod
    def _remove_version(self, stored: tf.Tensor) -> tf.Tensor:
        """Returns the values in `stored`, after checking that it has the current version."""


class _LocalVersionedVector(_VersionedVector):
    """The version is the number of padding elements in the variable.

    XLA drops `tf.Assert`, but it compiles a function again when a variable changes shape, and the
    shape check then fails.
    """

    def __init__(self, name: str, values: npt.ArrayLike) -> None:
        super().__init__(name, values, shape=[None])

    def _get_stored_values(self) -> np.ndarray:
        return np.pad(self._values, (0, self._version))

    def _remove_version(self, stored: tf.Tensor) -> tf.Tensor:
        size = len(self._values)
        if not tf.executing_eagerly():
            stored = tf.ensure_shape(stored, [size + self._version], _STALE_TRACE_OP_NAME)
        return tf.slice(stored, [0], [size]) if self._version else stored


class _RemoteVersionedVector(_VersionedVector):
    """The version is the last element of the variable, and an assertion compares it.

    TensorFlow aborts when a function in a cluster captures a variable with an unknown dimension.
    """

    def _get_stored_values(self) -> np.ndarray:
        return np.append(self._values, self._version)

    def _remove_version(self, stored: tf.Tensor) -> tf.Tensor:
        check = tf.debugging.assert_equal(
            stored[-1], np.float64(self._version), message=_STALE_TRACE_OP_NAME
        )
        with tf.control_dependencies([check]):
            return tf.slice(stored, [0], [len(self._values)])


def _get_constants(sources: HyperparameterSources) -> list[float]:
    return [float(x) if isinstance(x, float | int) else 0.0 for x in sources.values()]


class Hyperparameters:
    """Mirrors an optimizer's numeric attributes in a variable.

    Every method takes `sources`, which must always have the same names in the same order.
    """

    def __init__(self, sources: HyperparameterSources) -> None:
        is_remote = is_connected_to_cluster()
        vector_class = _RemoteVersionedVector if is_remote else _LocalVersionedVector
        self._array = vector_class("settings", _get_constants(sources))
        self.variable = self._array.variable

    def assign(self, sources: HyperparameterSources, name: str | None = None) -> None:
        """Stores `sources`. Inside a `tf.function`, `name` is assigned in order with its steps."""
        mask = None
        if name is not None:
            mask = [key == name and not is_dynamic(source) for key, source in sources.items()]
        self._array.assign(_get_constants(sources), mask)

    def invalidate_traced_steps(self) -> None:
        """Makes each function that has traced `read` raise an InvalidArgumentError when it runs."""
        self._array.invalidate_reads()

    def read_value(
        self, sources: HyperparameterSources, name: str, call_count: Variable | None = None
    ) -> Number:
        """Returns one value of `read`, and remains valid after `invalidate_traced_steps`."""
        if is_dynamic(source := sources[name]):
            return evaluate_hyperparameter(source, call_count)
        index = list(sources).index(name)
        if tf.executing_eagerly():
            return _get_constants(sources)[index]
        return self._array.read_stored_values()[index]

    def read(
        self, sources: HyperparameterSources, call_count: tf.Tensor | Variable | None = None
    ) -> dict[str, Number]:
        """Returns each hyperparameter as a float or a float64 scalar. `None` reads as 0."""
        return self.read_with_vector(sources, call_count)[0]

    def read_with_vector(
        self, sources: HyperparameterSources, call_count: tf.Tensor | Variable | None = None
    ) -> tuple[dict[str, Number], Operand]:
        """Returns the result of `read`, and the same values as one float64 vector."""
        vector = self._array.read()
        constants = _get_constants(sources) if tf.executing_eagerly() else tf.unstack(vector)
        values = {
            name: evaluate_hyperparameter(source, call_count) if is_dynamic(source) else constant
            for (name, source), constant in zip(sources.items(), constants, strict=True)
        }
        if any(map(is_dynamic, sources.values())):
            return values, pack_vector(list(values.values()))
        return values, vector
