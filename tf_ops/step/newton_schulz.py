"""Orthogonalizes a stack of matrices with TensorFlow's matrix products.

One Newton-Schulz step is `x = p(x x^T) x`, with the polynomial `p(r) = a + b r + c r^2`. The next
Gram matrix is `p(r) r p(r)`, so a run of steps needs the rectangular `x` only at its two ends
(Gram Newton-Schulz, https://tridao.me/blog/2026/gram-newton-schulz/).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_ops import _compat
from tf_ops._runtime import cuda

# Keras adds this to the Frobenius norm, so a zero matrix stays zero.
_NORM_EPSILON = 1e-7
# Each step multiplies the rounding error of a Gram matrix by up to `a**2`. These bound the product
# over a run. With the default `a` they allow 3 steps in float16 and 5 in float32.
_MAX_ERROR_GROWTH = {tf.float16: 2e3, tf.float32: 2.5e5, tf.float64: 2.5e5}
# A narrower panel loses more in the efficiency of its product than it saves in arithmetic.
_MIN_PANEL_ROWS = 192
_MAX_PANELS = 4
# Rounding rotates the eigenvectors of each Gram matrix. To treat the product of more factors than
# this as symmetric gives errors of several percent for an ill-conditioned matrix.
_MAX_COMMUTING_FACTORS = 3
# The multiply-adds of one product of a batch, from which XLA saves a millisecond in each step.
_MIN_COMPILED_WORK = 1 << 23


@dataclasses.dataclass(frozen=True)
class NewtonSchulz:
    """The constants of Muon's orthogonalization.

    Attributes:
        coefficients: The `a`, `b` and `c` of the polynomial.
        step_count: The number of steps.
        rms_rate: The root mean square of an element of an ideal update, or `None` for no scaling.
    """

    coefficients: tuple[float, float, float]
    step_count: int
    rms_rate: float | None

    def compute_update_scale(self, rows: int, columns: int) -> float:
        """Returns the factor between an orthogonalized matrix and its update."""
        return 1.0 if self.rms_rate is None else self.rms_rate * math.sqrt(max(rows, columns))

    def select_dtype(self, dtype: tf.DType, device: str) -> tf.DType:
        """Returns the dtype of the products, and of the result, for an input of `dtype`.

        float16 replaces TensorFloat-32. Both have 11 significant bits, and it is twice as fast.
        """
        uses_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        return (
            tf.float16 if dtype == tf.float32 and uses_tf32 and cuda.may_be_gpu(device) else dtype
        )

    def orthogonalize(self, matrices: tf.Tensor, device: str) -> tf.Tensor:
        """Moves the singular values of each matrix in the last two axes towards 1."""
        dtype = self.select_dtype(matrices.dtype, device)
        if _compat.is_tracing_xla() or not tf.compat.v1.executing_eagerly_outside_functions():
            return self.iterate(matrices, dtype, cuda.may_be_gpu(device))
        spec = tf.TensorSpec(matrices.shape, matrices.dtype)
        return _trace_iteration(self, spec, dtype, device)(matrices)

    def iterate(self, matrices: tf.Tensor, dtype: tf.DType, is_on_gpu: bool) -> tf.Tensor:
        """The ops of `orthogonalize`, with products in `dtype`."""
        norms = tf.sqrt(tf.reduce_sum(tf.square(matrices), [-2, -1], keepdims=True))
        x = tf.cast(matrices * (1 / (norms + _NORM_EPSILON)), dtype)
        size, length = sorted(x.shape[-2:])
        # A GPU gains more from few launches than from less arithmetic.
        panel_count = 1 if is_on_gpu else min(max(size // _MIN_PANEL_ROWS, 1), _MAX_PANELS)
        for run_length in self._list_run_lengths(size, length, panel_count, dtype):
            x = self._run_steps(x, run_length, panel_count)
        return x

    def _list_run_lengths(
        self, size: int, length: int, panel_count: int, dtype: tf.DType
    ) -> list[int]:
        """Divides the steps into runs that each start from a new Gram matrix, shortest first."""
        # To continue a run takes three symmetric products of side `size`. To start one takes a
        # symmetric and a general product with the long side.
        symmetric_cost = (panel_count + 1) / (2 * panel_count)
        max_run_length = 1
        if 3 * symmetric_cost * size < (1 + symmetric_cost) * length:
            growth = max(self.coefficients[0] ** 2, 2)
            max_run_length = max(int(math.log(_MAX_ERROR_GROWTH[dtype], growth)), 1)
        run_count = math.ceil(self.step_count / max_run_length)
        return [(self.step_count + index) // run_count for index in range(run_count)]

    def _run_steps(self, x: tf.Tensor, step_count: int, panel_count: int) -> tf.Tensor:
        a, b, c = self.coefficients
        is_tall = x.shape[-2] > x.shape[-1]
        if panel_count == 1:
            multiply = tf.matmul
            gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        else:
            multiply = functools.partial(_multiply_in_panels, panel_count=panel_count)
            wide = tf.linalg.matrix_transpose(x) if is_tall else x
            gram = multiply(wide, wide)
        diagonal = a * tf.eye(gram.shape[-1], dtype=x.dtype)
        # Up to rounding, all of these matrices are polynomials of the first `gram`, and symmetric.
        for index in range(step_count):
            factor = c * multiply(gram, gram) + (b * gram + diagonal)
            if index == 0:
                product = factor
            elif index < _MAX_COMMUTING_FACTORS:
                product = multiply(factor, product)
            else:
                product = tf.matmul(factor, product)
            if index < step_count - 1:
                gram = multiply(factor, multiply(gram, factor))
        return tf.matmul(x, product, transpose_b=True) if is_tall else tf.matmul(product, x)


@functools.lru_cache(maxsize=256)
def _trace_iteration(
    newton_schulz: NewtonSchulz, spec: tf.TensorSpec, dtype: tf.DType, device: str
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns `iterate` as a function, which all batches of one shape share.

    On a CPU, XLA compiles it if the work repays the compilation, and is 1.2 to 1.6 times faster.
    On a GPU, a user may have disabled XLA because its toolchain is missing.
    """
    is_on_gpu = cuda.may_be_gpu(device)
    work = spec.shape.num_elements() * min(spec.shape[-2:])
    function = tf.function(
        lambda matrices: newton_schulz.iterate(matrices, dtype, is_on_gpu),
        autograph=False,
        jit_compile=not is_on_gpu and work >= _MIN_COMPILED_WORK,
    )
    with tf.init_scope():
        return function.get_concrete_function(spec)


def _multiply_in_panels(left: tf.Tensor, right: tf.Tensor, panel_count: int) -> tf.Tensor:
    """Returns `left right^T`, which must be symmetric.

    It computes `panel_count` panels of rows up to the diagonal, and copies the other blocks.
    """
    size = left.shape[-2]
    ranges = list(itertools.pairwise(size * i // panel_count for i in range(panel_count + 1)))
    panels = [
        tf.matmul(left[..., start:end, :], right[..., :end, :], transpose_b=True)
        for start, end in ranges
    ]
    rows = [
        tf.concat(
            [panels[i], *(tf.linalg.matrix_transpose(x[..., start:end]) for x in panels[i + 1 :])],
            -1,
        )
        for i, (start, end) in enumerate(ranges)
    ]
    return tf.concat(rows, -2)
