"""The fused Adagrad optimizer."""

import keras

from keras_opt._config.constraints import NON_NEGATIVE, Hyperparameter
from keras_opt._config.optimizer_spec import BASE_EXTRA_ARGUMENTS, OptimizerSpec
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers._mixins.rowwise import RowwiseMixin
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step


@register_optimizer
class Adagrad(RowwiseMixin, FusedOptimizer, keras.optimizers.Adagrad):
    """Divides by the root of the sum of squared gradients: a fused `keras.optimizers.Adagrad`.

    ```
    s += g * g
    w -= learning_rate * g / sqrt(s + epsilon)
    ```

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        initial_accumulator_value: The initial value of `s`.
        epsilon: A small constant that keeps the denominator positive.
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
        rowwise: Whether `s` of an embedding table is one value for each row, which takes the mean
            of `g * g` over that row.
        state_dtype: `"bfloat16"` or `"int8"` to store the slots in less memory.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.Adagrad(0.1), loss="mse")
    ```

    Reference:
        Duchi et al., 2011, "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization".
    """

    SPEC = OptimizerSpec(
        rule=step.ADAGRAD,
        rule_hyperparameters={"epsilon": NON_NEGATIVE},
        extra_arguments={**BASE_EXTRA_ARGUMENTS, "rowwise": False},
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: Hyperparameter = 1e-7,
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
        rowwise: bool = False,
        state_dtype: StateDType = None,
        master_weight_bits: int = 32,
        **kwargs: object,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            initial_accumulator_value=initial_accumulator_value,
            epsilon=epsilon,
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

    def _is_zero_gradient_no_op(self) -> bool:
        return True
