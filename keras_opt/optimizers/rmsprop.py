"""The fused RMSprop optimizer."""

import keras
import tensorflow as tf

from keras_opt._compat.variables import Variable
from keras_opt._config.constraints import MOMENTUM, POSITIVE, UNIT_INTERVAL, Hyperparameter
from keras_opt._config.optimizer_spec import OptimizerSpec
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step

_CENTERED_REASON = "rounding could make the `centered` variance negative"


@register_optimizer
class RMSprop(FusedOptimizer, keras.optimizers.RMSprop):
    """Divides by the root mean square of recent gradients: a fused `keras.optimizers.RMSprop`.

    ```
    s = rho * s + (1 - rho) * g * g
    mean = rho * mean + (1 - rho) * g if centered else 0
    velocity = momentum * velocity + learning_rate * g / sqrt(s - mean * mean + epsilon)
    w -= velocity
    ```

    Where rounding makes the argument of `sqrt` zero or negative, `epsilon` replaces it.

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        rho: The decay rate of the moving averages.
        momentum: The decay rate of the velocity. With 0, no velocity is stored.
        epsilon: A small constant that keeps the denominator positive.
        centered: Whether to divide by the standard deviation instead of the root mean square.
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
        state_dtype: `"bfloat16"` or `"int8"` to store the slots in less memory. It must be `None`
            if `centered` is set.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.RMSprop(1e-3, momentum=0.9), loss="mse")
    ```

    Reference:
        Tieleman and Hinton, 2012, "Neural Networks for Machine Learning", lecture 6.5.
    """

    SPEC = OptimizerSpec(
        rule=step.RMSPROP,
        rule_hyperparameters={"rho": UNIT_INTERVAL, "momentum": MOMENTUM, "epsilon": POSITIVE},
        velocity_includes_learning_rate=True,
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        rho: Hyperparameter = 0.9,
        momentum: Hyperparameter = 0.0,
        epsilon: Hyperparameter = 1e-7,
        centered: bool = False,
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
            rho=rho,
            momentum=momentum,
            epsilon=epsilon,
            centered=centered,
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
        return _CENTERED_REASON if self.centered else None

    def _validate_combination(self, name: str, value: object) -> None:
        super()._validate_combination(name, value)
        if name == "centered" and value and self.state_dtype is not None:
            raise ValueError(
                f"`centered` cannot be combined with `state_dtype`, because {_CENTERED_REASON}."
            )

    def update_step(
        self, gradient: tf.Tensor, variable: Variable, learning_rate: Variable | tf.Tensor
    ) -> None:
        """Applies the rule on the fallback path: Keras's, with a positive `centered` variance."""
        if not self.centered or tf.as_dtype(variable.dtype).is_complex:
            super().update_step(gradient, variable, learning_rate)
            return
        slots = self._find_weight(variable).slots
        mean_square, mean = slots["velocity"], slots["average_gradient"]
        g, rate = (tf.cast(x, variable.dtype) for x in (gradient, learning_rate))
        self.assign(mean_square, self.rho * mean_square + (1 - self.rho) * tf.square(g))
        self.assign(mean, self.rho * mean + (1 - self.rho) * g)
        variance = mean_square - tf.square(mean) + self.epsilon
        variance = tf.where(variance <= 0, tf.zeros_like(variance) + self.epsilon, variance)
        increment = rate * g / tf.sqrt(variance)
        if (velocity := slots.get("momentum")) is not None:
            self.assign(velocity, self.momentum * velocity + increment)
            increment = velocity
        self.assign_sub(variable, increment)
