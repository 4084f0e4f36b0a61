"""The fused AdamW optimizer."""

import keras

from keras_opt._config.constraints import Hyperparameter
from keras_opt._config.stock_arguments import get_stock_error
from keras_opt._state.slot_formats import StateDType
from keras_opt.optimizers.adam import Adam
from keras_opt.optimizers.base import register_optimizer


@register_optimizer
class AdamW(Adam, keras.optimizers.AdamW):
    """Adam with decoupled weight decay: a fused `keras.optimizers.AdamW`.

    ```
    w -= learning_rate * weight_decay * w
    m += (g - m) * (1 - beta_1)
    v += (g * g - v) * (1 - beta_2)
    w -= learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)
    ```

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        weight_decay: The rate of decoupled weight decay.
        beta_1: The decay rate of the first moment.
        beta_2: The decay rate of the second moment.
        epsilon: A small constant that keeps the denominator positive.
        amsgrad: Whether to divide by the running maximum of the second moment (Reddi et al., 2018).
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
    model.compile(optimizer=keras_opt.AdamW(1e-3, weight_decay=0.1, state_dtype="int8"), loss="mse")
    ```

    Reference:
        Loshchilov and Hutter, 2019, "Decoupled Weight Decay Regularization".
    """

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        weight_decay: Hyperparameter = 0.004,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-7,
        amsgrad: bool = False,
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
            weight_decay=weight_decay,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            nesterov=nesterov,
            epsilon_form=epsilon_form,
            skip_nonfinite=skip_nonfinite,
            lazy=lazy,
            rowwise=rowwise,
            state_dtype=state_dtype,
            master_weight_bits=master_weight_bits,
            **kwargs,
        )

    def _validate_combination(self, name: str, value: object) -> None:
        super()._validate_combination(name, value)
        if name == "weight_decay" and value is None:
            error = ValueError("`weight_decay` cannot be None for AdamW. Set it to 0 instead.")
            raise get_stock_error(type(self), {name: value}) or error
