"""The fused schedule-free AdamW optimizer."""

import functools
from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from keras_opt._compat.optimizer_attributes import get_trainable_variables
from keras_opt._compat.schedule_free import ScheduleFreeBase, install_training_hook
from keras_opt._compat.variables import Variable, get_replica_variable
from keras_opt._compat.wrappers import list_model_optimizers
from keras_opt._config.constraints import BETA, NON_NEGATIVE, Constraint, Hyperparameter
from keras_opt._config.hyperparameters import as_float64_scalar
from keras_opt._config.optimizer_spec import OptimizerSpec
from keras_opt._state.schedule_free import SQUARED_RATE_SUM, IterateAverages
from keras_opt._state.slot_formats import StateDType
from keras_opt._state.slot_store import Initializer
from keras_opt._step.fallback.schedule_free import ScheduleFreeUpdate
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step


def _copy_weight(variable: Variable, shape: Sequence[int], dtype: str) -> tf.Tensor:
    """Initializes `momentum` as Keras does, for a stock optimizer that loads it.

    The rule ignores the initial value, so it is zero where the weight cannot be read yet.
    """
    weight = get_replica_variable(variable)
    if tf.executing_eagerly() and weight.is_initialized():
        return tf.cast(tf.convert_to_tensor(weight), dtype)
    return tf.zeros(shape, dtype)


def restore_model_weights(model: keras.Model) -> None:
    """Replaces the averages with which an earlier `fit` ended, in a Keras or `tf_keras` model."""

    def restore_weights(optimizer: ScheduleFreeAdamW) -> None:
        optimizer.restore_training_weights(model.trainable_weights)

    for optimizer in list_model_optimizers(model):
        if isinstance(optimizer, ScheduleFreeAdamW):
            optimizer.call_when_restored(functools.partial(restore_weights, optimizer))


@functools.cache
def _install_hook_once() -> None:
    install_training_hook(restore_model_weights)


@register_optimizer
class ScheduleFreeAdamW(FusedOptimizer, ScheduleFreeBase):
    """AdamW that averages its iterates instead of decaying the learning rate.

    It has the arguments of `keras.optimizers.ScheduleFreeAdamW`, and the rule of the paper:

    ```
    rate = learning_rate * min(1, t / warmup_steps)
    v += (g * g - v) * (1 - beta_2)
    z -= rate * (g / (sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * y)
    x += (z - x) * rate**2 / (the sum of rate**2 so far)
    y = (1 - beta_1) * z + beta_1 * x
    ```

    The weights hold `y` during training. `fit` ends with the average `x`, which is the point to
    evaluate, and a later `fit` continues from `y`. `keras_opt.SwapEMAWeights` validates on `x`.

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        beta_1: The share of the average in the point at which gradients are taken. It must be
            positive, because the average is derived from that point.
        beta_2: The decay rate of the second moment.
        epsilon: A small constant that keeps the denominator positive.
        warmup_steps: The number of updates over which the rate increases linearly.
        weight_decay: The rate of decoupled weight decay, or `None` for no decay.
        clipnorm: The maximum norm of each gradient.
        clipvalue: The maximum absolute value of each gradient element.
        global_clipnorm: The maximum norm of all gradients together.
        use_ema: Whether to keep an exponential moving average of `y`, which then replaces `x` at
            the end of `fit` and in validation.
        ema_momentum: The decay rate of that average.
        ema_overwrite_frequency: If set, the average replaces the weights every this many updates.
        loss_scale_factor: A static factor that `scale_loss` applies and the step divides out.
        gradient_accumulation_steps: If set, each update uses the mean gradient of this many calls.
        name: The optimizer's name.
        skip_nonfinite: Whether to skip a step in which a gradient is NaN or infinite.
        lazy: Whether a sparse gradient updates only the rows that it contains.
        state_dtype: Must be `None`, because `z` needs the precision of a weight.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.ScheduleFreeAdamW(warmup_steps=100), loss="mse")
    model.fit(x, y, validation_split=0.1, callbacks=[keras_opt.SwapEMAWeights()])
    ```

    Reference:
        Defazio et al., 2024, "The Road Less Scheduled".
    """

    SPEC = OptimizerSpec(
        rule=step.SCHEDULE_FREE_ADAMW,
        rule_hyperparameters={
            "beta_1": Constraint("a number in (0, 1]", lambda x: 0 < x <= 1),
            "beta_2": BETA,
            "epsilon": NON_NEGATIVE,
            "warmup_steps": NON_NEGATIVE,
        },
    )

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.0025,
        beta_1: Hyperparameter = 0.9,
        beta_2: Hyperparameter = 0.999,
        epsilon: Hyperparameter = 1e-8,
        warmup_steps: Hyperparameter = 0,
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
            epsilon=epsilon,
            warmup_steps=warmup_steps,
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
        _install_hook_once()

    def _get_full_precision_reason(self) -> str:
        return "`momentum` holds weight values, whose rounding error would exceed the step"

    def build(self, var_list: Iterable[Variable]) -> None:
        if self.built:
            return
        super().build(var_list)
        with self._enter_variable_scope():
            total = tf.Variable(0.0, trainable=False, dtype=tf.float64, name=SQUARED_RATE_SUM)
            self.fused_state.track_scalar(SQUARED_RATE_SUM, total)
        self.fused_state.store.scalars[SQUARED_RATE_SUM] = total

    def add_variable_from_reference(
        self,
        reference_variable: Variable,
        name: str | None = None,
        initializer: Initializer = "zeros",
    ) -> keras.Variable:
        if name == "momentum" and initializer == "zeros":
            initializer = functools.partial(_copy_weight, reference_variable)
        return super().add_variable_from_reference(reference_variable, name, initializer)

    def update_step(
        self, gradient: tf.Tensor, variable: Variable, learning_rate: Variable | tf.Tensor
    ) -> None:
        """The rule without weight decay, for the fallback path. `variable` holds `y`."""
        update = ScheduleFreeUpdate(
            **{
                name: tf.convert_to_tensor(getattr(self, name), tf.float64)
                for name in self.SPEC.rule_hyperparameters
            },
            learning_rate=as_float64_scalar(self.learning_rate),
            update_number=step.as_float64(self.iterations) + 1,
            squared_rate_sum=get_replica_variable(self._get_squared_rate_sum()).value(),
        )
        target = get_replica_variable(variable)
        gradient = tf.cast(gradient, target.dtype)
        update.apply(self._find_weight(variable), target, gradient, step.as_float64(learning_rate))

    def _get_squared_rate_sum(self) -> Variable:
        return self.fused_state.store.scalars[SQUARED_RATE_SUM]

    def get_iterate_averages(self) -> IterateAverages | None:
        """Returns `None` before `build` and under `use_ema`. It is not public API."""
        if not self.built or self.use_ema:
            return None
        return IterateAverages(
            self.fused_state.store.weights,
            self._get_squared_rate_sum(),
            step.as_float64(self._read_hyperparameter("beta_1")),
            self.training_weights,
        )

    @tf.autograph.experimental.do_not_convert
    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """Assigns to each variable in `var_list` its average `x`, under its constraint.

        `fit` ends with this call. It does nothing more until training has continued, so pass all
        variables in one call.

        Args:
            var_list: The variables to write. Those that the optimizer was not built on are ignored,
                unless all are such, as in a clone of the model: then they are matched by index.
        """
        variables = list(var_list)
        if variables and (averages := self.get_iterate_averages()) is not None:
            targets, is_clone = self._match_final_variables(variables)
            for weight, target in targets:
                if not weight.is_overwritten:
                    value = averages.compute_average(weight)
                    target.assign_value(target.cast_to_compute_dtype(value))
            if not is_clone:
                averages.mark_averaged()
        super().finalize_variable_values(variables)

    @tf.autograph.experimental.do_not_convert
    def restore_training_weights(self, var_list: Iterable[Variable] | None = None) -> None:
        """Reverses `finalize_variable_values`, to rounding. It does nothing during training.

        `fit` and `train_on_batch` begin with this call. A custom loop that omits it takes one
        gradient at the average, and its next update converts the weights that it writes.

        Args:
            var_list: The variables to write. The default is all that the optimizer was built on.
        """
        if (averages := self.get_iterate_averages()) is not None:
            variables = get_trainable_variables(self) if var_list is None else list(var_list)
            averages.restore_training_weights(variables)
