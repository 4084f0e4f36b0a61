"""The fused SGD optimizer."""

import keras

from keras_opt._config.constraints import MOMENTUM, Hyperparameter
from keras_opt._config.optimizer_spec import OptimizerSpec
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step


@register_optimizer
class SGD(FusedOptimizer, keras.optimizers.SGD):
    """Stochastic gradient descent with momentum: a fused `keras.optimizers.SGD`.

    ```
    velocity = momentum * velocity - learning_rate * g
    w += momentum * velocity - learning_rate * g if nesterov else velocity
    ```

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        momentum: The decay rate of the velocity. With 0, no velocity is stored.
        nesterov: Whether to use Nesterov momentum.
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
    model.compile(optimizer=keras_opt.SGD(0.1, momentum=0.9), loss="mse")
    ```

    Reference:
        Sutskever et al., 2013, "On the importance of initialization and momentum in deep learning".
    """

    SPEC = OptimizerSpec(
        rule=step.SGD,
        rule_hyperparameters={"momentum": MOMENTUM},
        velocity_includes_learning_rate=True,
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.01,
        momentum: Hyperparameter = 0.0,
        nesterov: bool = False,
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
            momentum=momentum,
            nesterov=nesterov,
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

    def _get_rule_flags(self) -> dict[str, bool]:
        return {"nesterov": self.nesterov}

    def _is_zero_gradient_no_op(self) -> bool:
        return not MOMENTUM.is_enabled(self.momentum)
