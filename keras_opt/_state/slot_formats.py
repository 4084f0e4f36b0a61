"""The formats in which a slot can be stored: full precision, bfloat16 or int8."""

import dataclasses
import math
from collections.abc import Callable

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from keras_opt._compat.variables import Variable, unwrap_variable
from keras_opt._state.master_weights import CorrectionFormat
from keras_opt._state.weight_state import WeightState
from tf_ops import step

type StateDType = str | tf.DType | npt.DTypeLike | None

# Below these sizes, the block exponents and the work on short blocks outweigh the saving.
_MIN_INT8_ELEMENTS = 4096
_MIN_INT8_ROW_ELEMENTS = 8


def get_compute_dtype_name(variable: Variable) -> str:
    """Returns the dtype of arithmetic on `variable`, which is the default dtype of its slots."""
    return step.get_compute_dtype(tf.as_dtype(variable.dtype)).name


def validate_state_dtype(value: object) -> str | None:
    """Returns the `state_dtype` argument as "bfloat16", "int8", or `None` for full precision."""
    if value is None:
        return None
    try:
        name = keras.backend.standardize_dtype(value)
    except ValueError, TypeError:
        name = None
    if name not in ("float32", "bfloat16", "int8"):
        raise ValueError(
            f'`state_dtype` must be None, "bfloat16" or "int8". Received: state_dtype={value!r}'
        )
    return None if name == "float32" else name


def select_slot_dtype(weight: WeightState) -> str:
    """Returns `weight.state_dtype` where it is supported and useful, or else full precision."""
    variable = unwrap_variable(weight.variable)
    compute_dtype, shape = get_compute_dtype_name(variable), tuple(variable.shape)
    if weight.state_dtype is None or compute_dtype != "float32":
        return compute_dtype
    is_too_small = math.prod(shape) < _MIN_INT8_ELEMENTS or (
        weight.is_lazy and math.prod(shape[1:]) < _MIN_INT8_ROW_ELEMENTS
    )
    return compute_dtype if weight.state_dtype == "int8" and is_too_small else weight.state_dtype


@dataclasses.dataclass(frozen=True)
class Int8Format:
    """Describes the contents of one flat int8 slot variable.

    Attributes:
        rule: The rule that owns the slot.
        slot: The slot's name in `rule`.
        shape: The shape of the decoded values.
        blocks_within_rows: Whether each row starts a new quantization block.
    """

    rule: step.RuleSpec
    slot: str
    shape: tuple[int, ...]
    blocks_within_rows: bool

    def encode(self, values: step.TensorLike) -> tf.Tensor:
        values = tf.cast(values, tf.float32)
        return step.encode_int8(values, self.rule, self.slot, self.blocks_within_rows)

    def decode(self, state: tf.Tensor | tf.Variable) -> np.ndarray:
        """Returns the values in bfloat16, which represents every code exactly."""
        values = step.decode_int8(state, self.rule, self.slot, self.blocks_within_rows, self.shape)
        return tf.cast(values, tf.bfloat16).numpy()


def get_int8_format(variable: Variable) -> Int8Format | CorrectionFormat | None:
    """Returns the format that `SlotStore` attached to `variable`, or `None` if it is not int8."""
    # A master has its format on the `tf.Variable`, which `optimizer.variables` lists as an alias.
    master_format = getattr(unwrap_variable(variable), "int8_format", None)
    return getattr(variable, "int8_format", master_format)


@dataclasses.dataclass(frozen=True)
class SlotOrigin:
    """The arguments from which `SlotStore` created a variable for a weight.

    Attributes:
        weight_index: The `WeightState.index` of the weight.
        name: The name that Keras or a subclass gave it, such as "momentum" or "average".
        initializer: Returns its initial value, given a shape and a dtype.
        weight_shape: The shape of the weight.
        slot_shape: The variable's shape relative to `weight_shape`.
    """

    weight_index: int
    name: str
    initializer: Callable[..., tf.Tensor]
    weight_shape: tuple[int, ...]
    slot_shape: step.SlotShape

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """The axes of the weight that the variable omits."""
        return self.slot_shape.get_reduced_axes(len(self.weight_shape))


def get_slot_origin(variable: keras.Variable) -> SlotOrigin | None:
    """Returns the origin that `SlotStore` attached to `variable`, or `None` for shared state."""
    return getattr(variable, "slot_origin", None)
