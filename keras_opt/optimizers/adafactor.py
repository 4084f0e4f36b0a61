"""The fused Adafactor optimizer."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_opt._compat.adafactor import AdafactorBuilder
from keras_opt._compat.variables import (
    Variable,
    get_replica_variable,
    get_variable_path,
    unwrap_variable,
)
from keras_opt._config.constraints import (
    NON_NEGATIVE,
    NON_POSITIVE,
    Constraint,
    Hyperparameter,
    validate_boolean,
)
from keras_opt._config.optimizer_spec import OptimizerSpec
from keras_opt._config.weight_options import ResolvedOptions
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step

_LAZY_REASON = "Adafactor's column moments and step size depend on every row"


def _compute_rms(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_mean(tf.square(x)))


def _compute_nonzero_root(moment: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.maximum(moment, np.finfo(moment.dtype.name).smallest_normal))


@register_optimizer
class Adafactor(FusedOptimizer, AdafactorBuilder):
    """Keeps a second moment for each row and column: a fused `keras.optimizers.Adafactor`.

    ```
    beta_2 = 1 - t**beta_2_decay
    r = beta_2 * r + (1 - beta_2) * mean(g * g + epsilon_1, axis=-1)
    c = beta_2 * c + (1 - beta_2) * mean(g * g + epsilon_1, axis=-2)
    u = g / sqrt(outer(r / mean(r), c))  # A vector has a moment for each element instead.
    u /= max(1, rms(u) / clip_threshold)
    w -= min(learning_rate, 1 / sqrt(t)) * max(epsilon_2, rms(w)) * u
    ```

    Args:
        learning_rate: The step size, relative to the root mean square of the weight. Like the other
            real-valued hyperparameters, it can be a number, a variable, a schedule or a callable.
        beta_2_decay: The exponent that determines the decay rate of the second moments.
        epsilon_1: A small constant that is added to each squared gradient.
        epsilon_2: The minimum of the root mean square that scales the step.
        clip_threshold: The maximum root mean square of the direction `u`.
        relative_step: Has no effect, as in Keras, which always limits the rate to `1 / sqrt(t)`.
        weight_decay: The rate of decoupled weight decay, or `None` for no decay.
        clipnorm: The maximum norm of each gradient.
        clipvalue: The maximum absolute value of each gradient element.
        global_clipnorm: The maximum norm of all gradients together.
        use_ema: Whether to keep an exponential moving average of the weights.
        ema_momentum: The decay rate of that average.
        ema_overwrite_frequency: If set, the average replaces the weights every this many updates.
        loss_scale_factor: A static factor that `scale_loss` applies and the step divides out.
        gradient_accumulation_steps: If set, each update uses the mean gradient of this many calls.
        name: The optimizer's name.
        skip_nonfinite: Whether to skip a step in which a gradient is NaN or infinite.
        lazy: Must be False. Without decay, a row that has no gradient is not written anyway.
        state_dtype: `"bfloat16"` or `"int8"` to store the moments of vectors in less memory. Row
            and column moments keep full precision.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.Adafactor(1e-2), loss="mse")
    ```

    Reference:
        Shazeer and Stern, 2018, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".
    """

    SPEC = OptimizerSpec(
        rule=step.ADAFACTOR,
        rule_hyperparameters={
            "beta_2_decay": NON_POSITIVE,
            "epsilon_1": NON_NEGATIVE,
            "epsilon_2": NON_NEGATIVE,
            "clip_threshold": Constraint("a positive number", lambda x: x > 0),
        },
        # `learning_rate_scale` must scale the step, because the rate has an upper limit.
        velocity_includes_learning_rate=True,
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_2_decay: Hyperparameter = -0.8,
        epsilon_1: Hyperparameter = 1e-30,
        epsilon_2: Hyperparameter = 1e-3,
        clip_threshold: Hyperparameter = 1.0,
        relative_step: bool = True,
        weight_decay: Hyperparameter | None = None,
        clipnorm: Hyperparameter | None = None,
        clipvalue: Hyperparameter | None = None,
        global_clipnorm: Hyperparameter | None = None,
        use_ema: bool = False,
        ema_momentum: Hyperparameter | None = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Hyperparameter | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        skip_nonfinite: bool = False,
        lazy: bool = False,
        state_dtype: StateDType = None,
        master_weight_bits: int = 32,
        **kwargs: object,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            beta_2_decay=beta_2_decay,
            epsilon_1=epsilon_1,
            epsilon_2=epsilon_2,
            clip_threshold=clip_threshold,
            relative_step=validate_boolean("relative_step", relative_step),
            weight_decay=weight_decay,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            skip_nonfinite=skip_nonfinite,
            lazy=lazy,
            state_dtype=state_dtype,
            master_weight_bits=master_weight_bits,
            **kwargs,
        )

    def _validate_combination(self, name: str, value: object) -> None:
        if name == "lazy" and value:
            raise ValueError(f"`lazy` must be False, because {_LAZY_REASON}.")
        super()._validate_combination(name, value)

    def _select_rules(
        self, variables: Sequence[Variable], options: Sequence[ResolvedOptions]
    ) -> list[step.RuleSpec]:
        for variable, weight_options in zip(variables, options, strict=True):
            if weight_options.get("lazy"):
                path = get_variable_path(variable)
                raise ValueError(f"`lazy` must be False for '{path}', because {_LAZY_REASON}.")
        ranks = [unwrap_variable(variable).shape.rank or 0 for variable in variables]
        return [step.FACTORED_ADAFACTOR if rank >= 2 else step.ADAFACTOR for rank in ranks]

    def _get_weight_rule(self, variable: Variable) -> step.RuleSpec:
        return self._find_weight(variable).rule

    def update_step(
        self, gradient: tf.Tensor, variable: Variable, learning_rate: Variable | tf.Tensor
    ) -> None:
        """Applies the rule on the fallback path. It divides by one factor at a time, as the kernel
        does, because their product underflows where a row and a column have no gradient.
        """

        def convert(value: object) -> tf.Tensor:
            return keras.ops.convert_to_tensor(value, variable.dtype)

        g, update_number = convert(gradient), convert(self.iterations + 1)
        squares = tf.square(g) + convert(self.epsilon_1)
        one_minus_beta_2 = update_number ** convert(self.beta_2_decay)

        def update_moment(slot: Variable, mean_square: tf.Tensor) -> tf.Tensor:
            old_moment = get_replica_variable(slot)
            moment = old_moment * (1 - one_minus_beta_2) + mean_square * one_minus_beta_2
            self.assign(slot, moment)
            return moment

        row_slot, column_slot, velocity = self._get_slots(variable)
        if self._get_weight_rule(variable).is_factored:
            rows = update_moment(row_slot, tf.reduce_mean(squares, -1))[..., None]
            columns = update_moment(column_slot, tf.reduce_mean(squares, -2))[..., None, :]
            row_mean = tf.reduce_mean(rows, -2, keepdims=True)
            column_factors = tf.sqrt(row_mean) / _compute_nonzero_root(columns)
            direction = g / _compute_nonzero_root(rows) * column_factors
            if velocity is not None:
                self.assign(velocity, rows / row_mean * columns)
        else:
            direction = g / _compute_nonzero_root(update_moment(velocity, squares))
        rate = tf.minimum(convert(learning_rate), tf.math.rsqrt(update_number))
        rate *= tf.maximum(convert(self.epsilon_2), _compute_rms(get_replica_variable(variable)))
        rate /= tf.maximum(convert(1), _compute_rms(direction) / convert(self.clip_threshold))
        self.assign_sub(variable, rate * direction)
