"""A fused optimizer as a `tf_keras` optimizer. Importing this module registers it there."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tf_keras

from keras_opt._compat import tf_keras_internals
from keras_opt._compat.distribute import get_strategy_scope
from keras_opt._compat.optimizer_attributes import get_call_counter
from keras_opt._compat.variables import Variable, unwrap_variable
from keras_opt._compat.wrappers import unwrap_loss_scale
from keras_opt._config.weight_selector import PatternList, VariableList
from keras_opt._state.serialization import Config, CustomObjects
from keras_opt._step.inputs import RawGradient
from keras_opt._step.reduction import sum_across_replicas
from keras_opt.adapters import _gradients
from keras_opt.adapters._gradients import GradientPairs
from keras_opt.loss_scale import LossScaleOptimizer
from keras_opt.optimizers.base import FusedOptimizer
from keras_opt.optimizers.schedule_free_adamw import restore_model_weights

type Loss = tf.Tensor | Callable[[], tf.Tensor]
type VariableSource = Sequence[Variable] | Callable[[], Sequence[Variable]]


class _CallableList(list[tf.Variable]):
    """In `tf_keras`, `variables` is used both as a property and as a method."""

    def __call__(self) -> list[tf.Variable]:
        return self


def _restore_bfloat16(value: npt.ArrayLike) -> np.ndarray:
    """Returns `value` as an array. A legacy `.h5` file stores bfloat16 as two opaque bytes."""
    array = np.asarray(value)
    return array.view(tf.bfloat16.as_numpy_dtype) if array.dtype == np.dtype("V2") else array


@tf_keras.saving.register_keras_serializable("keras_opt")
class TFKerasOptimizer(tf_keras_internals.DelegatingOptimizer):
    """The result of `keras_opt.as_tf_keras_optimizer`.

    Public attributes that `tf_keras` does not define, such as `beta_1`, `grad_norm` and
    `set_weight_options`, are those of `fused_optimizer`.

    Attributes:
        fused_optimizer: The optimizer whose step this runs.
    """

    # Attributes.

    def _is_forwarded(self, name: str) -> bool:
        is_own = name.startswith("_") or name == "fused_optimizer" or hasattr(type(self), name)
        return not is_own and hasattr(self.fused_optimizer, name)

    # A type checker would apply the return type to every attribute inherited from `tf_keras`.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if self._is_forwarded(name):
                return getattr(self.fused_optimizer, name)
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_forwarded(name):
            setattr(self.fused_optimizer, name, value)
        elif isinstance(getattr(type(self), name, None), property):
            # TensorFlow would otherwise track the value, and read the property first.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def learning_rate(self) -> tf.Variable | tf.Tensor:
        """The variable that callbacks assign, or the current value of a schedule."""
        return unwrap_variable(self.fused_optimizer.learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        self.fused_optimizer.learning_rate = value

    @property
    def iterations(self) -> tf.Variable:
        """The number of calls of `apply_gradients` that were not skipped."""
        return unwrap_variable(get_call_counter(unwrap_loss_scale(self.fused_optimizer)))

    @iterations.setter
    def iterations(self, variable: tf.Variable) -> None:
        if self.fused_optimizer.built:
            raise RuntimeError("`iterations` cannot be replaced after the optimizer is built.")
        if not isinstance(variable, tf.Variable) or (variable.shape, variable.dtype) != (
            self.iterations.shape,
            self.iterations.dtype,
        ):
            raise ValueError(
                f"`iterations` must be an int64 scalar variable. Received: {variable!r}"
            )
        tf_keras_internals.bind_call_counter(unwrap_loss_scale(self.fused_optimizer), variable)

    # State.

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Variable]) -> None:
        _gradients.build_optimizer(self.fused_optimizer, list(var_list))

    @property
    def variables(self) -> _CallableList:
        return _CallableList(map(unwrap_variable, self.fused_optimizer.variables))

    def set_weights(self, weights: Sequence[npt.ArrayLike]) -> None:
        self.fused_optimizer.set_weights(list(map(_restore_bfloat16, weights)))

    def exclude_from_weight_decay(
        self, var_list: VariableList = None, var_names: PatternList = None
    ) -> None:
        self.fused_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self.fused_optimizer.finalize_variable_values(var_list)

    # The step.

    def get_scaled_loss(self, loss: Loss) -> Loss:
        """Returns `loss` multiplied by the loss scale, if there is one."""
        if callable(loss):
            return lambda: _gradients.scale_loss(self.fused_optimizer, loss())
        return _gradients.scale_loss(self.fused_optimizer, loss)

    def get_unscaled_gradients(
        self, grads: Sequence[RawGradient | None]
    ) -> list[RawGradient | None]:
        """Returns `grads` divided by the loss scale, if there is one."""
        return _gradients.unscale_gradients(self.fused_optimizer, grads)

    def _compute_scaled_gradients(
        self, loss: Loss, var_list: VariableSource, tape: tf.GradientTape | None
    ) -> tuple[list[RawGradient | None], list[Variable]]:
        if tape is not None or callable(loss):
            with tape or tf.GradientTape() as tape:
                loss = self.get_scaled_loss(loss)
        pairs = super().compute_gradients(loss, var_list, tape)
        return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]

    @tf.autograph.experimental.do_not_convert
    def compute_gradients(
        self, loss: Loss, var_list: VariableSource, tape: tf.GradientTape | None = None
    ) -> GradientPairs:
        """As in `tf_keras`. A loss scale applies only during the backward pass."""
        gradients, variables = self._compute_scaled_gradients(loss, var_list, tape)
        return list(zip(self.get_unscaled_gradients(gradients), variables, strict=True))

    def aggregate_gradients(self, grads_and_vars: GradientPairs) -> GradientPairs:
        pairs = list(grads_and_vars)
        sums = iter(sum_across_replicas([g for g, _ in pairs if g is not None]))
        return [(None if g is None else next(sums), variable) for g, variable in pairs]

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: GradientPairs,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
    ) -> tf.Variable:
        """Runs one step with unscaled gradients, and returns `iterations`."""
        if pairs := list(grads_and_vars):
            gradients, variables = zip(*pairs, strict=True)
            self.build(variables)
            is_reduced = skip_gradients_aggregation or not experimental_aggregate_gradients
            _gradients.apply_unscaled_gradients(
                self.fused_optimizer, gradients, variables, is_reduced=is_reduced
            )
        return self.iterations

    @tf.autograph.experimental.do_not_convert
    def minimize(
        self, loss: Loss, var_list: VariableSource, tape: tf.GradientTape | None = None
    ) -> None:
        """Computes the gradients and runs one step, which also unscales them."""
        gradients, variables = self._compute_scaled_gradients(loss, var_list, tape)
        if variables:
            self.build(variables)
            self.fused_optimizer.apply(gradients, variables)

    # The config.

    def get_config(self) -> Config:
        config = keras.saving.serialize_keras_object(self.fused_optimizer)
        return {"optimizer": config, "is_legacy_optimizer": False}

    @classmethod
    def from_config(cls, config: Config, custom_objects: CustomObjects = None) -> TFKerasOptimizer:
        with tf_keras.saving.custom_object_scope(dict(custom_objects or {})):
            optimizer = keras.saving.deserialize_keras_object(config["optimizer"], custom_objects)
        adapter = create_adapter(optimizer)
        adapter.is_from_config = True
        return adapter


@tf_keras.saving.register_keras_serializable("keras_opt")
class TFKerasLossScaleOptimizer(TFKerasOptimizer, tf_keras_internals.BaseLossScaleOptimizer):
    """The adapter of a `keras_opt.LossScaleOptimizer`, with the attributes of `tf_keras`'s."""

    dynamic = True

    @property
    def loss_scale(self) -> tf.Tensor:
        return _gradients.read_loss_scale(self.fused_optimizer)

    @property
    def dynamic_counter(self) -> tf.Variable:
        return unwrap_variable(self.fused_optimizer.step_counter)

    @property
    def initial_scale(self) -> float:
        return self.fused_optimizer.initial_scale

    @property
    def dynamic_growth_steps(self) -> int:
        return self.fused_optimizer.dynamic_growth_steps

    @property
    def inner_optimizer(self) -> TFKerasOptimizer:
        return TFKerasOptimizer(self.fused_optimizer.inner_optimizer)


def create_adapter(optimizer: keras.Optimizer) -> TFKerasOptimizer:
    _gradients.validate_optimizer(optimizer)
    if isinstance(optimizer, LossScaleOptimizer):
        return TFKerasLossScaleOptimizer(optimizer)
    return TFKerasOptimizer(optimizer)


def _adapt_if_fused(optimizer: object) -> object:
    is_fused = isinstance(optimizer, FusedOptimizer | LossScaleOptimizer)
    return create_adapter(optimizer) if is_fused else optimizer


def _create_loss_scale_adapter(
    inner_optimizer: object,
    dynamic: bool = True,
    initial_scale: float | None = None,
    dynamic_growth_steps: int | None = None,
) -> TFKerasOptimizer | None:
    """Returns the replacement for `tf_keras`'s wrapper, if that has a dynamic scale around ours."""
    adapter = _adapt_if_fused(inner_optimizer)
    if not isinstance(adapter, TFKerasOptimizer) or dynamic is not True:
        return None
    arguments = {"initial_scale": initial_scale, "dynamic_growth_steps": dynamic_growth_steps}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    with get_strategy_scope(adapter.fused_optimizer):
        wrapper = LossScaleOptimizer(adapter.fused_optimizer, **arguments)  # type: ignore[arg-type]
    return create_adapter(wrapper)


tf_keras_internals.install_training_hook(restore_model_weights)
tf_keras_internals.install_compile_hook(_adapt_if_fused)
tf_keras_internals.install_loss_scale_hook(_create_loss_scale_adapter)
