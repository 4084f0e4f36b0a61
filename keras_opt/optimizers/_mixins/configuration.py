"""The constructor, the assignable attributes and the per-weight options of a fused optimizer."""

import functools
import weakref
from collections.abc import Sequence
from typing import ClassVar, cast

import keras
import tensorflow as tf

from keras_opt._compat import optimizer_attributes
from keras_opt._compat.distribute import wait_for_remote_write
from keras_opt._compat.hooks import HookedOptimizer
from keras_opt._compat.optimizer_attributes import get_call_counter
from keras_opt._compat.overrides import find_user_properties
from keras_opt._compat.saving import get_own_variables
from keras_opt._compat.sessions import is_building_session_graph
from keras_opt._compat.variables import Variable
from keras_opt._config.constraints import (
    CLIP_ATTRIBUTES,
    CONSTANT_VALIDATORS,
    FINITE,
    Constraint,
    Hyperparameter,
    is_dynamic,
    validate_boolean,
)
from keras_opt._config.foreign_sources import GraphScalar, adapt_source
from keras_opt._config.hyperparameters import Hyperparameters, HyperparameterSources
from keras_opt._config.mutation_guard import FEATURE_ATTRIBUTES, MutationGuard
from keras_opt._config.optimizer_spec import OptimizerSpec
from keras_opt._config.stock_arguments import get_stock_default, get_stock_error
from keras_opt._config.weight_options import ResolvedOptions, WeightOverride, validate_options
from keras_opt._config.weight_selector import PatternList, VariableList, create_selector
from keras_opt._state import serialization
from keras_opt._state.master_weights import validate_master_weight_bits
from keras_opt._state.serialization import FusedState
from keras_opt._state.slot_formats import StateDType, validate_state_dtype
from tf_ops.diagnostics import WarnOnce
from tf_ops.step import Number, RuleSpec

_CLIP_CONFLICT = "`global_clipnorm` cannot be combined with `clipnorm` or `clipvalue`."


def validate_built(optimizer: keras.Optimizer, method: str) -> None:
    if not optimizer.built:
        raise ValueError(f"`{method}` needs a built optimizer. Call `optimizer.build` first.")


class ConfigurationMixin(HookedOptimizer):
    """Validates each argument and assignment, and makes it visible to traced steps."""

    SPEC: ClassVar[OptimizerSpec]

    def __init__(
        self,
        *,
        skip_nonfinite: bool,
        lazy: bool,
        state_dtype: StateDType,
        master_weight_bits: int = 32,
        **kwargs: object,
    ) -> None:
        # Keras's constructors accept only Python floats for some arguments. So numbers are
        # converted first, and variables, schedules and callables are assigned afterwards.
        arguments = {name: self._validate_argument(name, value) for name, value in kwargs.items()}
        rate = arguments["learning_rate"] = self._validate_learning_rate(kwargs["learning_rate"])
        dynamic_names = [x for x in self.SPEC.hyperparameters if is_dynamic(arguments[x])]
        placeholders = {name: get_stock_default(type(self), name) for name in dynamic_names}
        if isinstance(rate, tf.Variable):
            placeholders["learning_rate"] = 0.0
        super().__init__(**arguments | placeholders)
        if isinstance(rate, tf.Variable):
            optimizer_attributes.bind_learning_rate(self, rate)
        elif isinstance(rate, float):
            optimizer_attributes.promote_learning_rate(self, rate)
        self._guard = MutationGuard()
        self._warnings = WarnOnce()
        self.fused_state = FusedState()
        self._hyperparameters = Hyperparameters(self._get_stored_hyperparameters())
        self.fused_state.track_graph_variable(
            serialization.HYPERPARAMETERS_KEY, self._hyperparameters.variable
        )
        with tf.init_scope():
            for name in dynamic_names:
                setattr(self, name, arguments[name])
        self.skip_nonfinite = skip_nonfinite
        self.lazy = lazy
        self.state_dtype = state_dtype
        self.master_weight_bits = master_weight_bits

    # Rule properties.

    def _select_rules(
        self, variables: Sequence[Variable], options: Sequence[ResolvedOptions]
    ) -> list[RuleSpec]:
        """Returns the rule of each variable. Each has the same arguments as `SPEC.rule`."""
        return [self.SPEC.rule] * len(variables)

    def _get_rule_flags(self) -> dict[str, bool]:
        """Returns the boolean arguments of the rule, by name."""
        return {}

    def _is_zero_gradient_no_op(self) -> bool:
        """Returns whether a zero gradient leaves a weight and its slots unchanged."""
        return False

    def _get_full_precision_reason(self) -> str | None:
        """Returns why the rule does not support `state_dtype`, or `None` if it does."""
        return None

    # Validation.

    def _validate_argument(self, name: str, value: object) -> object:
        """Returns `value` in its stored form. Where Keras rejects it too, the error is Keras's."""
        if name == "state_dtype":
            return validate_state_dtype(value)
        if name == "master_weight_bits":
            return validate_master_weight_bits(value)
        constraint = self.SPEC.hyperparameters.get(name)
        validate = CONSTANT_VALIDATORS.get(name) if constraint is None else constraint.validate
        try:
            return value if validate is None else validate(name, value)
        except ValueError as error:
            raise get_stock_error(type(self), {name: value}) or error from None

    def _validate_learning_rate(self, value: object) -> Hyperparameter | None:
        try:
            return FINITE.validate("learning_rate", value)
        except ValueError as error:
            raise get_stock_error(type(self), {"learning_rate": value}) or error from None

    def _validate_combination(self, name: str, value: object) -> None:
        """Raises a ValueError if `value` conflicts with another attribute."""
        if name in CLIP_ATTRIBUTES and value is not None:
            thresholds = {x: value if x == name else getattr(self, x) for x in CLIP_ATTRIBUTES}
            if sum(x is not None for x in thresholds.values()) > 1:
                raise get_stock_error(type(self), thresholds) or ValueError(_CLIP_CONFLICT)
            options = [override.options or {} for override in self.fused_state.options.overrides]
            if name != "global_clipnorm" and any("global_clipnorm" in x for x in options):
                raise ValueError(f"{_CLIP_CONFLICT} It was passed to `set_weight_options`.")
        elif name in ("use_ema", "ema_momentum"):
            pair = {"use_ema": self.use_ema, "ema_momentum": self.ema_momentum, name: value}
            if pair["use_ema"] and pair["ema_momentum"] is None:
                raise ValueError("`ema_momentum` cannot be None if `use_ema` is set.")
        elif name == "state_dtype":
            self._validate_rule_supports(cast(StateDType, value))

    def _validate_rule_supports(self, state_dtype: StateDType) -> None:
        if state_dtype is not None and (reason := self._get_full_precision_reason()):
            raise ValueError(f"`state_dtype` must be None for this optimizer, because {reason}.")

    # Assignment.

    def __setattr__(self, name: str, value: object) -> None:
        value = self._validate_argument(name, value)
        if "_hyperparameters" not in vars(self):
            super().__setattr__(name, value)
            return
        self._validate_combination(name, value)
        if name == "learning_rate":
            requires_trace = self._set_learning_rate(value)
        elif (constraint := self.SPEC.hyperparameters.get(name)) is not None:
            requires_trace = self._set_hyperparameter(name, constraint, value)
        else:
            requires_trace = (
                name in FEATURE_ATTRIBUTES
                and self.built
                and self._guard.validate_feature(name, getattr(self, name, value), value)
            )
            super().__setattr__(name, value)
        if requires_trace and self._guard.forget_traced_steps():
            self._hyperparameters.invalidate_traced_steps()

    def _set_learning_rate(self, value: object) -> bool:
        """Assigns the learning rate, and returns whether a traced step would ignore it."""
        # Keras copies the value of a tensor or variable, so these count as constants.
        if not tf.is_tensor(value := adapt_source(value)):
            value = self._validate_learning_rate(value)
        if isinstance(value, float) and is_building_session_graph() and not tf.inside_function():
            # No session would run the op that assigns the variable.
            value = GraphScalar(value)
        old = optimizer_attributes.get_learning_rate_source(self)
        super().__setattr__("learning_rate", value)
        is_replaced = optimizer_attributes.get_learning_rate_source(self) is not old
        if is_replaced and isinstance(old, keras.Variable):
            optimizer_attributes.release_learning_rate(old)
            optimizer_attributes.untrack_learning_rate(self)
            self.fused_state.layout.replace_variables(get_own_variables(self))
        elif not is_replaced and isinstance(old, keras.Variable | tf.Variable):
            wait_for_remote_write(old)
        return is_replaced

    def _set_hyperparameter(self, name: str, constraint: Constraint, source: object) -> bool:
        """Assigns a validated hyperparameter, and returns whether a traced step would ignore it."""
        requires_trace = self.built and (
            self._guard.validate_hyperparameter(name, constraint, getattr(self, name), source)
            or name in find_user_properties(type(self))
        )
        super().__setattr__(name, source)
        self._hyperparameters.assign(self._get_stored_hyperparameters(), name)
        if name == "loss_scale_factor" and not self.built:
            # A `MultiOptimizer` assigns it in the first trace of `fit`, which is never run.
            self._hyperparameters.assign(self._get_stored_hyperparameters())
        self._guard.record_assignment(name, is_built=self.built)
        self._update_option_default(name)
        return requires_trace

    def _update_option_default(self, name: str) -> None:
        if self.built and name in self.SPEC.option_attributes:
            self.fused_state.options.set_default(name, self._get_step_sources()[name])

    def _repeat_early_assignments(self) -> None:
        """Makes the function being traced write what it assigned before `build` made the table."""
        for name in self._guard.list_early_assignments():
            self._update_option_default(name)

    # Hyperparameters.

    def _get_hyperparameter_sources(self) -> HyperparameterSources:
        return {name: getattr(self, name) for name in self.SPEC.hyperparameters}

    def _get_stored_hyperparameters(self) -> HyperparameterSources:
        """Returns the sources, with `None` for each that a subclass defines as a property."""
        return {name: vars(self).get(name) for name in self.SPEC.hyperparameters}

    def _get_step_sources(self) -> HyperparameterSources:
        """Returns the sources, with a callable for each that a subclass defines as a property."""
        sources = self._get_hyperparameter_sources()
        if not (properties := find_user_properties(type(self))):
            return sources
        constraints = self.SPEC.hyperparameters
        # The options table keeps the callable, and must not keep the optimizer alive.
        return {
            name: functools.partial(getattr, weakref.proxy(self), name)
            if name in properties and constraints[name].is_enabled(source)
            else source
            for name, source in sources.items()
        }

    def _get_inherited_options(self) -> dict[str, Hyperparameter | None]:
        """Returns the value of each of `SPEC.option_attributes`."""
        values = {"lazy": self.lazy, **self._get_step_sources()}
        return {name: values[name] for name in self.SPEC.option_attributes}

    def _read_hyperparameter(self, name: str) -> Number:
        self._guard.has_scaled_loss |= name == "loss_scale_factor"
        return self._hyperparameters.read_value(
            self._get_step_sources(), name, get_call_counter(self)
        )

    @property
    def iterations(self) -> keras.Variable | tf.Tensor:
        """The number of updates so far."""
        if not self.gradient_accumulation_steps:
            return super().iterations
        counter = get_call_counter(self)
        steps = self._read_hyperparameter("gradient_accumulation_steps")
        return tf.convert_to_tensor(counter) // tf.cast(steps, counter.dtype)

    # Per-weight options.

    def exclude_from_weight_decay(
        self, var_list: VariableList = None, var_names: PatternList = None
    ) -> None:
        """As in Keras, but the exclusions are saved with the optimizer."""
        self._validate_not_built("exclude_from_weight_decay")
        self.fused_state.options.add_override(WeightOverride(create_selector(var_list, var_names)))

    def set_weight_options(
        self,
        var_list: VariableList = None,
        var_names: PatternList = None,
        *,
        l2: float | None = None,
        coupled_decay: float | None = None,
        weight_decay: Hyperparameter | None = None,
        learning_rate_scale: Hyperparameter | None = None,
        global_clipnorm: Hyperparameter | None = None,
        lazy: bool | None = None,
        state_dtype: StateDType = None,
        rowwise: bool | None = None,
        orthogonalize: bool | None = None,
    ) -> None:
        """Overrides options for some weights. For each option, the last call takes precedence.

        Args:
            var_list: The variables to select. With neither this nor `var_names`, all are selected.
            var_names: Patterns to search for in `variable.path`. Each must match a variable.
            l2: Adds `2 * l2 * w` to the gradient after clipping, like `keras.regularizers.L2`.
            coupled_decay: Adds `coupled_decay * w`, like the `weight_decay` of PyTorch's Adam.
            weight_decay: The rate of decoupled decay: a number, variable or schedule.
            learning_rate_scale: Scales the step and the decoupled decay: a number, variable or
                schedule. With 0 the weight is not updated, but its moments are.
            global_clipnorm: This weight's threshold. With 0 it is omitted from the global norm.
            lazy: Whether a sparse gradient updates only the rows that it contains.
            state_dtype: `"bfloat16"` or `"int8"` for this weight's slots, or `"float32"` for full
                precision.
            rowwise: For `Adagrad`, `Adam` and `AdamW`, whether the accumulator or second moment is
                one value for each index of the weight's first axis.
            orthogonalize: For `Muon`, whether the weight takes the orthogonalized update instead
                of AdamW's.
        """
        if rowwise is not None and "rowwise" not in self.SPEC.extra_arguments:
            raise ValueError(
                f"`rowwise` is an option of Adagrad, Adam and AdamW, not of {type(self).__name__}."
            )
        if orthogonalize is not None and not isinstance(self, keras.optimizers.Muon):
            raise ValueError(f"`orthogonalize` is an option of Muon, not of {type(self).__name__}.")
        if global_clipnorm is not None and (self.clipnorm, self.clipvalue) != (None, None):
            raise ValueError(_CLIP_CONFLICT)
        self._validate_not_built("set_weight_options")
        if state_dtype is not None:
            state_dtype = validate_state_dtype(state_dtype)
            self._validate_rule_supports(state_dtype)
            state_dtype = state_dtype or "float32"
        # The empty pattern matches every path.
        selects_all = var_list is None and var_names is None
        selector = create_selector(var_list, "" if selects_all else var_names)
        options = {
            "l2": l2,
            "coupled_decay": coupled_decay,
            "weight_decay": weight_decay,
            "learning_rate_scale": learning_rate_scale,
            "global_clipnorm": global_clipnorm,
            "lazy": None if lazy is None else validate_boolean("lazy", lazy),
            "state_dtype": state_dtype,
            "rowwise": rowwise,
            "orthogonalize": orthogonalize,
        }
        self.fused_state.options.add_override(WeightOverride(selector, validate_options(options)))

    def _validate_not_built(self, method: str) -> None:
        if self.built:
            raise ValueError(f"`{method}()` can only be configured before the optimizer is built.")
