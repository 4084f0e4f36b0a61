"""The Keras facade that every fused optimizer shares."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence

import keras
import tensorflow as tf

from keras_opt._compat import optimizer_attributes
from keras_opt._compat.distribute import (
    get_strategy,
    get_strategy_scope,
    get_writable_variable,
)
from keras_opt._compat.hooks import GradientPairs, StepHooks
from keras_opt._compat.optimizer_attributes import get_call_counter
from keras_opt._compat.variables import Variable, get_replica_variable, unwrap_variable
from keras_opt._config.hyperparameters import as_float64_scalar
from keras_opt._state import serialization
from keras_opt._state.master_weights import reconcile_master_weight
from keras_opt._state.reset import INITIALIZER_ATTRIBUTE
from keras_opt._state.slot_formats import get_compute_dtype_name, validate_state_dtype
from keras_opt._state.slot_store import Initializer
from keras_opt._state.weight_state import WeightState
from keras_opt._step import pipeline
from keras_opt._step.dynamic_loss_scale import DynamicLossScale
from keras_opt._step.fused_plan import PlanCache
from keras_opt._step.inputs import RawGradient, StepInputs, select_clip_mode
from keras_opt._step.reduction import run_on_replicas, sum_across_replicas
from keras_opt.optimizers._mixins.automatic_wrapper import AutomaticWrapperMixin, unregister_wrapper
from keras_opt.optimizers._mixins.configuration import ConfigurationMixin, validate_built
from keras_opt.optimizers._mixins.inspection import InspectionMixin
from keras_opt.optimizers._mixins.saving import SavingMixin
from tf_ops.step import TensorLike, as_float64


def register_optimizer[T: type](cls: T) -> T:
    """Registers `cls` with Keras's serialization, and omits `**kwargs` from its signature.

    The constructor forwards `**kwargs` only so that Keras can reject or warn about them.
    """
    constructor = vars(cls)["__init__"]
    signature = inspect.signature(constructor)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    constructor.__signature__ = signature.replace(parameters=parameters)
    return keras.saving.register_keras_serializable("keras_opt")(cls)


def resolve_variables(
    optimizer: keras.Optimizer, gradient_count: int, variables: Iterable[Variable] | None
) -> list[Variable]:
    """Returns the variables of a call of `apply`, and builds `optimizer` on them if necessary."""
    if variables is None:
        if not optimizer.built:
            raise ValueError(
                "When passing `grads` without `trainable_variables`, the optimizer must already be "
                "built. Call `optimizer.build(trainable_variables)` first."
            )
        variables = optimizer_attributes.get_trainable_variables(optimizer)
    variables = list(variables)
    if gradient_count != len(variables):
        raise ValueError(
            "`grads` and `trainable_variables` must have the same length. Received "
            f"{gradient_count} gradients for {len(variables)} variables."
        )
    if not optimizer.built:
        optimizer.build(variables)
    return variables


class FusedOptimizer(SavingMixin, InspectionMixin, ConfigurationMixin, AutomaticWrapperMixin):
    """Replaces the step of the Keras optimizer that follows it in a class's bases.

    A subclass sets `SPEC`, writes out its constructor, and overrides the methods under "Rule
    properties" in `ConfigurationMixin` where their defaults do not apply.
    """

    @tf.autograph.experimental.do_not_convert
    def regularization_loss(self) -> tf.Tensor:
        """Returns the sum of `l2 * sum(w ** 2)`: the loss whose gradient the `l2` option adds."""
        validate_built(self, "regularization_loss")
        terms = [
            l2 * tf.reduce_sum(tf.square(tf.cast(w.variable, get_compute_dtype_name(w.variable))))
            for w in self.fused_state.store.weights
            if (l2 := w.options.get("l2")) and not w.is_overwritten
        ]
        dtype = tf.float64 if any(term.dtype == tf.float64 for term in terms) else tf.float32
        return tf.add_n([tf.zeros([], dtype), *(tf.cast(term, dtype) for term in terms)])

    # State.

    @contextlib.contextmanager
    def _enter_variable_scope(self) -> Iterator[None]:
        with tf.init_scope(), get_strategy_scope(self), keras.name_scope(self.name, caller=self):
            yield

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Variable]) -> None:
        """Creates the state for the variables in `var_list`."""
        if self.built:
            return
        variables = list(var_list)
        for variable in variables:
            if not isinstance(unwrap_variable(variable), tf.Variable):
                name = getattr(variable, "path", variable)
                raise ValueError(f"Expected a built and initialized variable. Received: {name!r}")
        state = self.fused_state
        options = state.options.resolve(variables, self._get_inherited_options())
        rules = self._select_rules(variables, options)
        state_dtype = validate_state_dtype(self.state_dtype)
        state.store.set_weights(
            variables, options, rules, state_dtype, StepHooks(self), self.master_weight_bits
        )
        self._validate_storage()
        self._plans = PlanCache()
        with self._enter_variable_scope():
            table = state.options.create_table()
            state.track_graph_variable(serialization.WEIGHT_OPTIONS_KEY, table)
            super().build(variables)
            state.store.finalize(get_strategy(self))
            state.track_masters()
        self._repeat_early_assignments()
        for index, buffer in enumerate(state.store.flat_buffers.variables):
            state.track_graph_variable(f"flat_state_{index}", buffer)

    def _validate_storage(self) -> None:
        """Raises a ValueError if the rule or the backend does not support a weight's storage."""
        store = self.fused_state.store
        for weight in store.weights:
            self._validate_rule_supports(weight.state_dtype)
        weights = [
            x for x in store.weights if x.rule.is_rowwise or x.master_weight_bits in (24, 16)
        ]
        if weights and (reasons := store.list_fallback_reasons(StepHooks(self).find_overridden())):
            pipeline.validate_fallback_support(self._get_label(), weights, reasons[0])

    def _get_label(self) -> str:
        return f"Optimizer '{self.name}' ({type(self).__name__})"

    def add_variable_from_reference(
        self,
        reference_variable: Variable,
        name: str | None = None,
        initializer: Initializer = "zeros",
    ) -> keras.Variable:
        """As in Keras, but state is float32 for a half-precision weight, or of `state_dtype`."""
        store = self.fused_state.store
        weight = store.get_weight(reference_variable)
        if weight is None:
            return super().add_variable_from_reference(reference_variable, name, initializer)
        variable = store.create_variable(
            weight, name or "var", initializer, self.add_variable, get_strategy(self)
        )
        # The variable's `SlotOrigin` replaces this initializer, which may hold a whole int8 slot.
        vars(variable).pop(INITIALIZER_ATTRIBUTE, None)
        return variable

    @tf.autograph.experimental.do_not_convert
    def master_weight(self, variable: Variable) -> tf.Tensor:
        """Returns the float32 value of a half-precision variable, or the value of any other."""
        validate_built(self, "master_weight")
        weight = self._find_weight(variable)
        value = reconcile_master_weight(unwrap_variable(weight.variable), weight.master)
        return value if weight.master_weight_bits is None else tf.cast(value, tf.float32)

    @property
    def grad_norm(self) -> tf.Variable:
        """The last step's global gradient norm, after unscaling and before clipping."""
        return self.fused_state.grad_norm

    @property
    def skipped_steps(self) -> tf.Variable:
        """The number of steps that were skipped because a gradient was not finite."""
        return self.fused_state.skipped_steps

    def _find_weight(self, variable: Variable) -> WeightState:
        return self.fused_state.store.find_weight(variable)

    # The step.

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: TensorLike) -> TensorLike:
        """As in Keras, but a traced call follows later assignments to `loss_scale_factor`."""
        # A wrapper scales the loss itself, and never calls this method.
        unregister_wrapper(self)
        if self.loss_scale_factor is None:
            return loss
        factor = as_float64(self._read_hyperparameter("loss_scale_factor"))
        tensor = tf.convert_to_tensor(loss)
        return tensor * tf.cast(factor, tensor.dtype)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Iterable[RawGradient | None],
        trainable_variables: Iterable[Variable] | None = None,
    ) -> None:
        """Runs one step. `trainable_variables` defaults to the variables passed to `build`."""
        if not (grads := list(grads)):
            return
        self.apply_with_loss_scale(grads, trainable_variables, None)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """As in Keras, and warns if most steps since the previous call were skipped."""
        super().finalize_variable_values(var_list)
        self.fused_state.skip_reporter.report(self.name)

    def apply_with_loss_scale(
        self,
        grads: Sequence[RawGradient | None],
        trainable_variables: Iterable[Variable] | None,
        loss_scale: DynamicLossScale | None,
    ) -> None:
        """The body of `apply`, which `LossScaleOptimizer` also calls. It is not public API."""
        variables = resolve_variables(self, len(grads), trainable_variables)
        self.fused_state.skip_reporter.start(get_call_counter(self))
        gradients, variables = optimizer_attributes.filter_empty_gradients(self, grads, variables)
        weights = self.fused_state.store.bind_weights(variables)

        def run_step(replica_gradients: Sequence[RawGradient], is_reduced: bool) -> None:
            inputs = self._create_step_inputs(weights, loss_scale)
            pipeline.run_step(inputs, replica_gradients, variables, is_reduced)

        run_on_replicas(run_step, gradients, weights[0].variable)

    def _create_step_inputs(
        self, weights: Sequence[WeightState], loss_scale: DynamicLossScale | None
    ) -> StepInputs:
        state, sources = self.fused_state, self._get_step_sources()
        call_counter = get_replica_variable(get_call_counter(self))
        call_count = call_counter.value()
        hyperparameters, vector = self._hyperparameters.read_with_vector(sources, call_count)
        return StepInputs(
            optimizer_label=self._get_label(),
            spec=self.SPEC,
            weights=weights,
            call_count=call_count,
            learning_rate=as_float64_scalar(self.learning_rate),
            hyperparameters=hyperparameters,
            hyperparameter_vector=vector,
            hyperparameter_sources=sources,
            option_table=state.options.read_table(call_count),
            rule_flags=self._get_rule_flags(),
            clip_mode=select_clip_mode(sources, state.options.uses_global_clipnorm),
            use_ema=self.use_ema,
            skip_nonfinite=self.skip_nonfinite,
            is_zero_gradient_no_op=self._is_zero_gradient_no_op(),
            store=state.store,
            plans=self._plans,
            call_counter=call_counter,
            statistics=state.statistics,
            loss_scale=loss_scale,
            hooks=StepHooks(self),
            guard=self._guard,
            warnings=self._warnings,
        )

    def _sum_gradients(self, pairs: GradientPairs) -> GradientPairs:
        gradients, variables = zip(*pairs, strict=True)
        return list(zip(sum_across_replicas(gradients), variables, strict=True))

    def assign(self, variable: Variable, value: TensorLike) -> None:
        super().assign(get_writable_variable(variable), value)

    def assign_add(self, variable: Variable, value: TensorLike) -> None:
        super().assign_add(get_writable_variable(variable), value)

    def assign_sub(self, variable: Variable, value: TensorLike) -> None:
        super().assign_sub(get_writable_variable(variable), value)
