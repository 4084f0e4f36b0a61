"""The masters of half-precision weights: float32 copies, or int8 corrections."""

import dataclasses

import numpy as np
import tensorflow as tf

from keras_opt._compat.variables import Variable, unwrap_variable
from keras_opt._state.weight_state import WeightState
from tf_ops.step import TensorLike

# The dtype of a master for each value of `master_weight_bits`.
MASTER_DTYPES = {32: tf.float32, 24: tf.int8, 16: None}

# One unit of a correction is this fraction of the distance to the next half-precision value.
_CORRECTION_UNIT = 1 / 256
# A correction of -128 is a tie. It decodes to this fraction, so that it rounds to the stored value.
_MAX_CORRECTION_FRACTION = 0.5 - 2**-13


def validate_master_weight_bits(value: object) -> int:
    if (array := np.asarray(value)).shape == () and (bits := array.item()) in list(MASTER_DTYPES):
        return int(bits)
    raise ValueError(
        f"`master_weight_bits` must be 32, 24 or 16. Received: master_weight_bits={value!r}"
    )


def needs_master_weight(weight: WeightState) -> bool:
    """Returns whether `master_weight_bits` applies to `weight`."""
    is_half_precision = unwrap_variable(weight.variable).dtype in (tf.float16, tf.bfloat16)
    return is_half_precision and not weight.is_overwritten


def _compute_spacing(stored: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
    """Returns the float32 difference to the neighbor of larger (1) or smaller (-1) magnitude."""
    # TensorFlow would run int32 arithmetic on the host, also for a tensor on a GPU.
    bits = tf.cast(tf.bitcast(stored, tf.int16), tf.int64) + tf.cast(direction, tf.int64)
    neighbor = tf.bitcast(tf.cast(bits, tf.int16), stored.dtype)
    spacing = tf.cast(neighbor, tf.float32) - tf.cast(stored, tf.float32)
    return tf.where(tf.math.is_finite(spacing), spacing, 0.0)


def apply_correction(stored: tf.Tensor, correction: tf.Tensor) -> tf.Tensor:
    """Returns the float32 value of a half-precision tensor with its int8 `correction`.

    The result rounds to `stored`, whatever `correction` is. `HalfCodec` is the kernels' equivalent.
    """
    units = tf.cast(correction, tf.float32)
    fraction = tf.minimum(abs(units) * _CORRECTION_UNIT, _MAX_CORRECTION_FRACTION)
    value, offset = tf.cast(stored, tf.float32), _compute_spacing(stored, tf.sign(units)) * fraction
    # A sum would lose the sign of a zero.
    return tf.where(tf.equal(offset, 0), value, value + offset)


def compute_correction(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns the int8 correction with which `tf.cast(value, dtype)` is nearest to `value`."""
    stored = tf.cast(value, dtype)
    rounded = tf.cast(stored, tf.float32)
    direction = tf.sign(abs(value) - abs(rounded))
    direction = tf.where(tf.math.is_finite(direction), direction, 0.0)
    fraction = tf.math.divide_no_nan(value - rounded, _compute_spacing(stored, direction))
    units = tf.round(direction * fraction / _CORRECTION_UNIT)
    return tf.cast(tf.clip_by_value(units, -128, 127), tf.int8)


def reconcile_master_weight(variable: tf.Variable, master: tf.Variable | None) -> tf.Tensor:
    """Returns the value of `variable` in the precision of `master`. It rounds to `variable`.

    A write to `variable` from outside the optimizer therefore takes precedence over the master.
    """
    stored = tf.convert_to_tensor(variable)
    if master is None:
        return stored
    exact = tf.convert_to_tensor(master)
    if exact.dtype == tf.int8:
        return apply_correction(stored, exact)
    return tf.where(tf.cast(exact, stored.dtype) == stored, exact, tf.cast(stored, tf.float32))


@dataclasses.dataclass(frozen=True, eq=False)
class CorrectionFormat:
    """Converts between the int8 master of `variable` and a float32 one, which Keras files hold."""

    variable: Variable

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    def encode(self, values: TensorLike) -> tf.Tensor:
        return compute_correction(tf.cast(values, tf.float32), unwrap_variable(self.variable).dtype)

    def decode(self, state: tf.Tensor | tf.Variable) -> np.ndarray:
        return np.asarray(reconcile_master_weight(unwrap_variable(self.variable), state))
