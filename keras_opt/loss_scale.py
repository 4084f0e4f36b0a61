"""Dynamic loss scaling."""

import inspect
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self, cast

import keras
import tensorflow as tf

from keras_opt._compat.distribute import assign_to_all_replicas, is_updating_replica
from keras_opt._compat.optimizer_attributes import (
    build_untracked,
    filter_empty_gradients,
    get_call_counter,
    mark_built,
)
from keras_opt._compat.variables import Variable
from keras_opt._compat.wrapper_methods import Gradients, HookedWrapper, WrapperMethods
from keras_opt._compat.wrappers import get_member_optimizers
from keras_opt._config.constraints import BASE_HYPERPARAMETERS, Hyperparameter, is_dynamic
from keras_opt._config.hyperparameters import Hyperparameters, HyperparameterSources
from keras_opt._config.weight_selector import PatternList, VariableList
from keras_opt._state import serialization
from keras_opt._state.serialization import Config, CustomObjects, FusedState
from keras_opt._step import pipeline
from keras_opt._step.delegating import DelegatingBackend, unscale_gradient, validate_gradients
from keras_opt._step.dynamic_loss_scale import (
    LOSS_SCALE_HYPERPARAMETERS,
    SCALE_CONSTRAINT,
    DynamicLossScale,
)
from keras_opt._step.inputs import RawGradient
from keras_opt.optimizers._mixins.inspection import WrapperInspectionMixin
from keras_opt.optimizers._mixins.wrapper_saving import WrapperSavingMixin
from keras_opt.optimizers.base import FusedOptimizer, resolve_variables
from tf_ops.step import TensorLike

# Keras sets these attributes on every optimizer. The wrapper forwards them to its inner optimizer.
_FORWARDED_ATTRIBUTES = BASE_HYPERPARAMETERS.keys() - {"loss_scale_factor"} | {"use_ema"}
_DEFAULT_MIN_SCALE = 2.0**-24
# The value of a config that has no `min_scale`.
_FORMAT_1_MIN_SCALE = 1.0


def contains_fused_optimizer(optimizer: keras.Optimizer) -> bool:
    """Returns whether `optimizer` is fused, or is a `MultiOptimizer` with a fused member."""
    return any(isinstance(x, FusedOptimizer) for x in get_member_optimizers(optimizer))


def _validate_inner_optimizer(inner_optimizer: object) -> None:
    if not isinstance(inner_optimizer, keras.Optimizer) or isinstance(
        inner_optimizer, keras.optimizers.LossScaleOptimizer
    ):
        raise TypeError(
            "`inner_optimizer` must be a Keras optimizer that is not a LossScaleOptimizer. "
            f"Received: {inner_optimizer=}"
        )


def _validate_scale(name: str, value: object) -> float | tf.Variable:
    if callable(value):
        raise ValueError(f"`{name}` must be a number or a variable. Received: {name}={value!r}")
    return SCALE_CONSTRAINT.validate(name, value)


def _validate_scales(initial_scale: object, min_scale: object) -> tuple[float, float | tf.Variable]:
    """Returns both arguments. The default `min_scale` decreases to a lower `initial_scale`."""
    initial = float(_validate_scale("initial_scale", initial_scale))
    minimum = _validate_scale("min_scale", min_scale)
    if initial >= float(minimum):
        return initial, minimum
    if float(minimum) == _DEFAULT_MIN_SCALE:
        return initial, initial
    raise ValueError(f"`initial_scale` is below `min_scale`: {initial_scale=}, {min_scale=}")


@keras.saving.register_keras_serializable("keras_opt")
class LossScaleOptimizer(WrapperSavingMixin, WrapperInspectionMixin, HookedWrapper):
    """Keras's `LossScaleOptimizer`, with the check, the unscaling and the skip in the fused step.

    A step whose gradients are not finite is skipped and halves the scale. The scale doubles after
    `dynamic_growth_steps` consecutive finite steps. Hyperparameters and per-weight methods are
    forwarded to `inner_optimizer`.

    Under `mixed_float16`, `compile` adds this wrapper to a fused optimizer. Construct it yourself
    to set its arguments, or for a custom training loop.

    Args:
        inner_optimizer: A fused optimizer, or any other Keras optimizer.
        initial_scale: The scale of the first step.
        dynamic_growth_steps: The number of consecutive finite steps after which the scale doubles.
        name: The optimizer's name.
        min_scale: The lower bound of the scale. The default decreases to a lower `initial_scale`.

    Example:

    ```python
    keras.mixed_precision.set_global_policy("mixed_float16")
    model.compile(optimizer=keras_opt.LossScaleOptimizer(keras_opt.AdamW()), loss="mse")
    ```

    Reference:
        Micikevicius et al., 2018, "Mixed Precision Training".
    """

    def __init__(
        self,
        inner_optimizer: keras.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        *,
        min_scale: float = _DEFAULT_MIN_SCALE,
        **kwargs: object,
    ) -> None:
        _validate_inner_optimizer(inner_optimizer)
        initial_scale, min_scale = _validate_scales(initial_scale, min_scale)
        super().__init__(inner_optimizer, initial_scale, dynamic_growth_steps, name, **kwargs)
        if isinstance(inner_optimizer, FusedOptimizer):
            # Keras's constructor has assigned `loss_scale_factor`, as a `MultiOptimizer` would.
            inner_optimizer.fused_state.layout.is_member = False
        self.min_scale = min_scale
        # Keras creates these in `build`, so a `scale_loss` traced earlier would never see a change.
        self.step_counter = self.add_variable((), dtype="int", name="step_counter")
        self.dynamic_scale = self.add_variable(
            (), keras.initializers.Constant(initial_scale), "float32", name="dynamic_scale"
        )
        self._hyperparameters = Hyperparameters(self._get_hyperparameter_sources())
        self._attach_fused_state()
        for attribute in _FORWARDED_ATTRIBUTES:
            delattr(self, attribute)

    def _attach_fused_state(self) -> None:
        """Shares the state of a fused inner optimizer, or else creates the wrapper's own."""
        if not isinstance(self.inner_optimizer, FusedOptimizer):
            self.fused_state = FusedState(saves_exclusions=False)
        elif "fused_state" in vars(self):
            del self.fused_state
        self._get_fused_state().track_graph_variable(
            serialization.LOSS_SCALE_HYPERPARAMETERS_KEY, self._hyperparameters.variable
        )

    # Attributes.

    def _is_initialized(self) -> bool:
        return "_hyperparameters" in vars(self)

    def _is_forwarded(self, name: str) -> bool:
        if name in vars(self) or name.startswith("_") or name == "fused_state":
            return False
        return self._is_initialized() and name in vars(self.inner_optimizer)

    # A type checker would apply the return type to every attribute inherited from Keras.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if self._is_forwarded(name):
                return getattr(self.inner_optimizer, name)
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: object) -> None:
        if (name == "loss_scale_factor" and value is not None) or (name == "dynamic" and not value):
            # Keras's constructor rejects both, so this raises its error.
            keras.optimizers.LossScaleOptimizer(None, **{name: value})
        if name == "dynamic_growth_steps":
            value = LOSS_SCALE_HYPERPARAMETERS[name].validate(name, value)
        if not self._is_initialized():
            super().__setattr__(name, value)
        elif name == "inner_optimizer":
            self._set_inner_optimizer(value)
        elif name == "initial_scale":
            self._set_scales(value, self.min_scale)
            if not self.built:
                assign_to_all_replicas(self.dynamic_scale, self.initial_scale)
        elif name == "min_scale":
            self._set_scales(self.initial_scale, value)
        elif self._is_forwarded(name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)
            if name in LOSS_SCALE_HYPERPARAMETERS:
                self._hyperparameters.assign(self._get_hyperparameter_sources(), name)

    def _set_scales(self, initial_scale: object, min_scale: object) -> None:
        initial_scale, min_scale = _validate_scales(initial_scale, min_scale)
        old = self.min_scale
        if old is not min_scale and (is_dynamic(old) or is_dynamic(min_scale)):
            self._hyperparameters.invalidate_traced_steps()
        super().__setattr__("initial_scale", initial_scale)
        super().__setattr__("min_scale", min_scale)
        self._hyperparameters.assign(self._get_hyperparameter_sources(), "min_scale")

    def _set_inner_optimizer(self, inner_optimizer: keras.Optimizer) -> None:
        _validate_inner_optimizer(inner_optimizer)
        if inner_optimizer is self.inner_optimizer:
            return
        if self.built:
            raise ValueError("`inner_optimizer` cannot change after `build`. Create a new wrapper.")
        inner_optimizer.loss_scale_factor = None
        super().__setattr__("inner_optimizer", inner_optimizer)
        self._attach_fused_state()

    def _get_hyperparameter_sources(self) -> HyperparameterSources:
        return {name: getattr(self, name) for name in LOSS_SCALE_HYPERPARAMETERS}

    def _get_fused_state(self) -> FusedState:
        return vars(self).get("fused_state") or self.inner_optimizer.fused_state

    @property
    def grad_norm(self) -> tf.Variable:
        """The last step's global gradient norm, after unscaling and before clipping."""
        return self._get_fused_state().grad_norm

    @property
    def skipped_steps(self) -> tf.Variable:
        """The number of steps that were skipped because a gradient was not finite."""
        return self._get_fused_state().skipped_steps

    # Methods of the inner optimizer.

    def _get_fused_inner(self, method: str) -> keras.Optimizer:
        if not isinstance(self.inner_optimizer, FusedOptimizer):
            raise TypeError(
                f"`{method}` needs a fused `inner_optimizer`. Convert it with `keras_opt.fuse`."
            )
        return self.inner_optimizer

    def exclude_from_weight_decay(
        self, var_list: VariableList = None, var_names: PatternList = None
    ) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def set_weight_options(
        self,
        var_list: VariableList = None,
        var_names: PatternList = None,
        **options: Hyperparameter | None,
    ) -> None:
        self._get_fused_inner("set_weight_options").set_weight_options(
            var_list, var_names, **options
        )

    def regularization_loss(self) -> tf.Tensor:
        return self._get_fused_inner("regularization_loss").regularization_loss()

    def master_weight(self, variable: Variable) -> tf.Tensor:
        return self._get_fused_inner("master_weight").master_weight(variable)

    # The step.

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Variable]) -> None:
        variables = list(var_list)
        if not self.inner_optimizer.built:
            build_untracked(self.inner_optimizer, variables)
        mark_built(self, variables)

    def _get_loss_scale(self) -> DynamicLossScale:
        return DynamicLossScale(
            scale=self.dynamic_scale,
            finite_step_counter=self.step_counter,
            hyperparameters=self._hyperparameters,
            sources=self._get_hyperparameter_sources(),
        )

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: TensorLike) -> tf.Tensor:
        """Returns `loss` multiplied by the current scale."""
        return keras.ops.multiply(loss, self._get_loss_scale().read_scale())

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Iterable[RawGradient | None],
        trainable_variables: Iterable[Variable] | None = None,
    ) -> None:
        """Runs one step with the gradients of a loss that `scale_loss` returned."""
        if not (grads := list(grads)):
            return
        variables = resolve_variables(self, len(grads), trainable_variables)
        WrapperMethods(self).run_step(grads, variables)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[RawGradient | None, Variable]]
    ) -> keras.Variable | tf.Tensor:
        """Runs one step, and returns `iterations`. Keras's wrapper returns an unused counter."""
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def _run_step(self, gradients: Gradients, variables: Sequence[Variable] | None) -> None:
        variables = resolve_variables(self, len(gradients), variables)
        inner, methods, state = self.inner_optimizer, WrapperMethods(self), self._get_fused_state()
        has_fused_apply = type(inner).apply is FusedOptimizer.apply and "apply" not in vars(inner)
        if has_fused_apply and not methods.find_overridden():
            inner.apply_with_loss_scale(gradients, variables, self._get_loss_scale())
            return
        state.skip_reporter.start(get_call_counter(inner))
        if all(gradient is None for gradient in gradients):
            # This raises Keras's error. The inner optimizer warns if only some are `None`.
            filter_empty_gradients(self, gradients, variables)
        backend = DelegatingBackend(
            gradients=validate_gradients(gradients, variables),
            variables=variables,
            methods=methods,
            scale=self._get_loss_scale().read_scale(),
            statistics=state.statistics,
            inner_records_norm=isinstance(inner, FusedOptimizer),
            inner_casts_gradients=not contains_fused_optimizer(inner),
        )
        pipeline.run_stages(backend)

    def _unscale_gradients(self, gradients: Gradients, variables: Sequence[Variable]) -> Gradients:
        methods, scale = WrapperMethods(self), self._get_loss_scale().read_scale()
        return [
            g if g is None or methods.is_overwritten(v) else unscale_gradient(g, v, scale)
            for g, v in zip(gradients, variables, strict=True)
        ]

    def _accept_step(self, gradients: Gradients, variables: Sequence[Variable]) -> None:
        unscaled = WrapperMethods(self).unscale_gradients(gradients, variables)
        self.inner_optimizer.apply(unscaled, variables)
        self._update_scale(is_finite=True)

    def _skip_step(self) -> None:
        self._update_scale(is_finite=False)

    def _update_scale(self, *, is_finite: bool) -> None:
        if is_updating_replica(self.dynamic_scale):
            self._get_loss_scale().update_scale(tf.constant(is_finite))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """As in Keras, and warns if most steps since the previous call were skipped."""
        super().finalize_variable_values(var_list)
        self._get_fused_state().skip_reporter.report(self.inner_optimizer.name)

    # Saving.

    def get_scale_config(self) -> Config:
        """Returns the config without `inner_optimizer`. It is not public API."""
        return {
            "name": self.name,
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
            "min_scale": float(self.min_scale),
        }

    def get_config(self) -> Config:
        config = super().get_config()
        # An inner optimizer's `compile_config` describes its wrapper, which is this object.
        if contains_fused_optimizer(self.inner_optimizer):
            config["inner_optimizer"].pop("compile_config", None)
        return config | self.get_scale_config()

    @classmethod
    def from_config(cls, config: Config, custom_objects: CustomObjects = None) -> Self:
        initial_scale = cast(float, config.get("initial_scale", _FORMAT_1_MIN_SCALE))
        config = {"min_scale": min(_FORMAT_1_MIN_SCALE, initial_scale)} | config
        if "min_scale" in inspect.signature(cls).parameters:
            return super().from_config(config, custom_objects)
        # The constructor of a subclass may have only Keras's arguments.
        min_scale = config.pop("min_scale")
        wrapper = super().from_config(config, custom_objects)
        wrapper.min_scale = min_scale
        return wrapper
