"""The fused Adam optimizer."""

import keras
import tensorflow as tf

from keras_opt._compat.variables import Variable
from keras_opt._config.constraints import BETA, NON_NEGATIVE, Hyperparameter
from keras_opt._config.optimizer_spec import BASE_EXTRA_ARGUMENTS, OptimizerSpec
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers._mixins.rowwise import RowwiseMixin
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step


@register_optimizer
class Adam(RowwiseMixin, FusedOptimizer, keras.optimizers.Adam):
    """Adaptive moment estimation: a fused `keras.optimizers.Adam`.

    ```
    m += (g - m) * (1 - beta_1)
    v += (g * g - v) * (1 - beta_2)
    w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)
    ```

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        beta_1: The decay rate of the first moment.
        beta_2: The decay rate of the second moment.
        epsilon: A small constant that keeps the denominator positive.
        amsgrad: Whether to divide by the running maximum of the second moment (Reddi et al., 2018).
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
        nesterov: Whether to step by `beta_1 * m + (1 - beta_1) * g` instead of `m`, as TensorFlow's
            `ApplyAdam` does. This differs from `Nadam`.
        epsilon_form: `"keras"`, or `"paper"` to multiply `epsilon` by `sqrt(1 - beta_2**t)`, as in
            Algorithm 1 of Kingma and Ba and in PyTorch.
        skip_nonfinite: Whether to skip a step in which a gradient is NaN or infinite.
        lazy: Whether a sparse gradient updates only the rows that it contains.
        rowwise: Whether `v` of an embedding table is one value for each row, which takes the mean
            of `g * g` over that row.
        state_dtype: `"bfloat16"` or `"int8"` to store the slots in less memory.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.Adam(1e-3, global_clipnorm=1.0), loss="mse")
    ```

    Reference:
        Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".
    """

    SPEC = OptimizerSpec(
        rule=step.ADAM,
        rule_hyperparameters={"beta_1": BETA, "beta_2": BETA, "epsilon": NON_NEGATIVE},
        extra_arguments={
            **BASE_EXTRA_ARGUMENTS,
            "rowwise": False,
            "nesterov": False,
            "epsilon_form": "keras",
        },
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-7,
        amsgrad: bool = False,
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
        nesterov: bool = False,
        epsilon_form: str = "keras",
        skip_nonfinite: bool = False,
        lazy: bool = False,
        rowwise: bool = False,
        state_dtype: StateDType = None,
        master_weight_bits: int = 32,
        **kwargs: object,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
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
        self.rowwise = rowwise
        self.nesterov = nesterov
        self.epsilon_form = epsilon_form

    def _get_rule_flags(self) -> dict[str, bool]:
        return {"nesterov": self.nesterov, "paper_epsilon": self.epsilon_form == "paper"}

    def update_step(
        self, gradient: tf.Tensor, variable: Variable, learning_rate: Variable | tf.Tensor
    ) -> None:
        """Applies the rule on the fallback path: Keras's, plus `nesterov` and `epsilon_form`."""
        if not self.nesterov and self.epsilon_form == "keras":
            super().update_step(gradient, variable, learning_rate)
            return
        slots = self._find_weight(variable).slots
        m, v = slots["momentum"], slots["velocity"]
        g, rate, t = (
            tf.cast(x, variable.dtype) for x in (gradient, learning_rate, self.iterations + 1)
        )
        self.assign_add(m, (g - m) * (1 - self.beta_1))
        self.assign_add(v, (g * g - v) * (1 - self.beta_2))
        if self.amsgrad:
            self.assign(slots["velocity_hat"], tf.maximum(slots["velocity_hat"], v))
            v = slots["velocity_hat"]
        correction = tf.sqrt(1 - self.beta_2**t)
        epsilon = self.epsilon * correction if self.epsilon_form == "paper" else self.epsilon
        direction = self.beta_1 * m + (1 - self.beta_1) * g if self.nesterov else m
        alpha = rate * correction / (1 - self.beta_1**t)
        self.assign_sub(variable, alpha * direction / (tf.sqrt(v) + epsilon))
