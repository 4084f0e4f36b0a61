"""The fused Ftrl optimizer."""

import keras
import tensorflow as tf

from keras_opt._compat.variables import Variable, get_replica_variable
from keras_opt._config.constraints import FINITE, NON_NEGATIVE, NON_POSITIVE, Hyperparameter
from keras_opt._config.optimizer_spec import OptimizerSpec
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step


@register_optimizer
class Ftrl(FusedOptimizer, keras.optimizers.Ftrl):
    """Follow the regularized leader, with L1 and L2 terms: a fused `keras.optimizers.Ftrl`.

    ```
    p = -learning_rate_power
    z += g + 2 * l2_shrinkage * w - ((s + g * g)**p - s**p) / learning_rate * w
    s += g * g
    w = (clip(z, -l1, l1) - z) / ((s**p + beta) / learning_rate + 2 * l2)
    ```

    Where that gives no finite `w`, as at a learning rate of 0, `w`, `z` and `s` keep their values.

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        learning_rate_power: The exponent of `s` in the step size. With 0, the step size is fixed.
        initial_accumulator_value: The initial value of `s`.
        l1_regularization_strength: The L1 penalty `l1`, which sets small weights to exactly 0.
        l2_regularization_strength: The L2 penalty `l2`, which is added to the denominator.
        l2_shrinkage_regularization_strength: The L2 penalty `l2_shrinkage`, which is added to the
            gradient.
        beta: A constant that limits the first steps.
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
        lazy: Whether a sparse gradient updates only the rows that it contains.
        state_dtype: Must be `None`, because each weight is recomputed from its slots.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.Ftrl(0.1, l1_regularization_strength=1e-3), loss="mse")
    ```

    Reference:
        McMahan et al., 2013, "Ad Click Prediction: a View from the Trenches".
    """

    SPEC = OptimizerSpec(
        rule=step.FTRL,
        rule_hyperparameters={
            "learning_rate_power": NON_POSITIVE,
            "l1_regularization_strength": NON_NEGATIVE,
            "l2_regularization_strength": NON_NEGATIVE,
            "l2_shrinkage_regularization_strength": NON_NEGATIVE,
            "beta": FINITE,
        },
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        learning_rate_power: Hyperparameter = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Hyperparameter = 0.0,
        l2_regularization_strength: Hyperparameter = 0.0,
        l2_shrinkage_regularization_strength: Hyperparameter = 0.0,
        beta: Hyperparameter = 0.0,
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
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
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

    def _get_full_precision_reason(self) -> str | None:
        return "Ftrl recomputes each weight from its slots, so the weight would lose precision too"

    def update_step(
        self, gradient: tf.Tensor, variable: Variable, learning_rate: Variable | tf.Tensor
    ) -> None:
        """Applies the rule on the fallback path: Keras's, undone where the result is not finite."""
        targets = [variable, *self._find_weight(variable).slots.values()]
        old_values = [get_replica_variable(target).read_value() for target in targets]
        super().update_step(gradient, variable, learning_rate)
        is_finite = tf.math.is_finite(get_replica_variable(variable))
        # As in Keras, a gradient that is not finite spreads.
        is_kept = is_finite | ~tf.math.is_finite(tf.convert_to_tensor(gradient))
        for target, old_value in zip(targets, old_values, strict=True):
            self.assign(target, tf.where(is_kept, get_replica_variable(target), old_value))
