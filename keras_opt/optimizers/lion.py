"""The fused Lion optimizer."""

import keras

from keras_opt._config.constraints import UNIT_INTERVAL, Constraint, Hyperparameter
from keras_opt._config.optimizer_spec import OptimizerSpec
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step


@register_optimizer
class Lion(FusedOptimizer, keras.optimizers.Lion):
    """Steps by the sign of an interpolated momentum: a fused `keras.optimizers.Lion`.

    ```
    w -= learning_rate * sign(beta_1 * m + (1 - beta_1) * g)
    m = beta_2 * m + (1 - beta_2) * g
    ```

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        beta_1: The weight of the momentum in the step's direction.
        beta_2: The decay rate of the momentum.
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
        state_dtype: `"bfloat16"` or `"int8"` to store the slots in less memory.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.Lion(1e-4, weight_decay=0.1), loss="mse")
    ```

    Reference:
        Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms".
    """

    SPEC = OptimizerSpec(
        rule=step.LION,
        rule_hyperparameters={
            "beta_1": Constraint("a number in (0, 1]", lambda x: 0 < x <= 1),
            "beta_2": UNIT_INTERVAL,
        },
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.99,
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
            beta_1=beta_1,
            beta_2=beta_2,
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
