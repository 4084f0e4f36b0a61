"""Contains every use of a private TensorFlow name in this package."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save_context

type Signature = tuple[tf.DType, tuple[int, ...]]


def is_tracing_xla() -> bool:
    """Returns whether the ops being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def enter_eager_mode() -> AbstractContextManager[None]:
    """Returns a context that runs ops eagerly, even after `disable_eager_execution()`."""
    return tf.__internal__.eager_context.eager_mode()


def call_stablehlo(
    module: str, operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """Adds the `main` function of a StableHLO module to the XLA computation being traced."""
    # These modules are slow to import, and most programs never need them.
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    return list(
        xla.call_module(
            operands,
            version=9,
            module=stablehlo.serialize_portable_artifact_str(module, "1.8.0"),
            Tout=[result.dtype for result in results],
            Sout=[result.shape for result in results],
            platforms=["CPU"],
            disabled_checks=[xla.call_module_disable_check_platform()],
        )
    )


def remove_dynamic_size(x: tf.Tensor, axis: int) -> tf.Tensor:
    """In XLA, extends `axis` of `x` to its static upper bound. The new elements are undefined."""
    from tensorflow.compiler.tf2xla.python import xla

    return tf.ensure_shape(xla.remove_dynamic_dimension_size(x, axis), x.shape)


def register_batching(
    op_type: str, rule: Callable[[tf.Operation, list[tf.Tensor]], Sequence[tf.Tensor]]
) -> None:
    """Makes `tf.vectorized_map` replace an op with `rule(op, inputs)` instead of a loop.

    Every input and output of the rule has the batch as a new first axis.
    """

    @pfor.RegisterPFor(op_type)
    def convert_op(node: Any) -> list[Any]:
        node.stack_inputs()
        return [pfor.wrap(x, True) for x in rule(node.op, [x.t for x in node.inputs])]


class HandleFreeVariable(tf.Variable, tf.__internal__.types.Tensor):
    """TensorFlow's saving protocols for a variable that stores its value in another variable.

    A checkpoint treats it as any variable. A subclass implements `device`, `value` and `assign`.
    """

    _should_act_as_resource_variable = True

    def __init__(self, spec: tf.TensorSpec) -> None:
        self.spec = spec

    name = property(lambda self: self.spec.name)
    shape = property(lambda self: self.spec.shape)
    dtype = property(lambda self: self.spec.dtype)
    _unique_id = property(id)
    trainable = False
    constraint = None
    aggregation = tf.VariableAggregation.NONE
    synchronization = tf.VariableSynchronization.AUTO

    @property
    def handle(self) -> tf.Tensor:
        raise AttributeError(
            f"Variable '{self.name}' is a slice of a larger buffer, so it has no `handle`. Use "
            "`assign`, or the ops in `tf_ops`."
        )

    # TensorFlow probes these with `hasattr`, so they must raise an AttributeError, as they do for
    # any variable in eager mode.
    graph = op = handle

    def _strided_slice_assign(self, value: Any, **arguments: Any) -> tf.Variable:
        """Implements `variable[index].assign(value)`."""
        value = tf.convert_to_tensor(value, self.dtype)
        return self.assign(
            tf.raw_ops.TensorStridedSliceUpdate(input=self.value(), value=value, **arguments)
        )

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value(), dtype, name=name)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return tf.Variable, (self.numpy(), False)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {} if save_context.in_save_context() else {"VARIABLE_VALUE": self.value()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors["VARIABLE_VALUE"])

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        if self in object_map:
            object_map[self].assign(self.value())
            return
        host = tf.DeviceSpec.from_string(self.device).replace(device_type="CPU", device_index=0)
        with tf.device(host.to_string()):
            object_map[self] = tf.Variable(self.value(), trainable=False)


def has_signature(value: object, signature: Signature | None) -> bool:
    """Returns whether `value` is a tensor of that dtype and shape, without a `tf.TensorShape`."""
    return isinstance(value, tf.Tensor) and (value.dtype, value._shape_tuple()) == signature
