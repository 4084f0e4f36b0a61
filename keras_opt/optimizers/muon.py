"""The fused Muon optimizer."""

import contextlib
import dataclasses
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, cast

import tensorflow as tf

from keras_opt._compat.muon_hooks import HookedMuon
from keras_opt._compat.variables import Variable, get_variable_key
from keras_opt._config import matrix_selection as selection
from keras_opt._config.constraints import (
    BASE_HYPERPARAMETERS,
    BETA,
    FINITE,
    NON_NEGATIVE,
    POSITIVE_INTEGER,
    UNIT_INTERVAL,
    Hyperparameter,
    Validator,
    validate_boolean,
)
from keras_opt._config.optimizer_spec import BASE_EXTRA_ARGUMENTS, OptimizerSpec
from keras_opt._config.weight_identity import WeightIdentity, identify_weights
from keras_opt._config.weight_options import INHERITED_OPTIONS, ResolvedOptions
from keras_opt._state.slot_formats import StateDType
from keras_opt._state.weight_state import WeightState
from keras_opt._step.dynamic_loss_scale import DynamicLossScale
from keras_opt._step.fused_plan import PlanCache
from keras_opt._step.inputs import StepInputs
from keras_opt.optimizers.base import FusedOptimizer, register_optimizer
from tf_ops import step

_SELECTORS = {"auto": selection.select_hidden_matrices, "keras": selection.select_keras_matrices}


def _validate_matrix_selection(name: str, value: object) -> object:
    if not isinstance(value, str) or value not in _SELECTORS:
        raise ValueError(f'`{name}` must be "auto" or "keras". Received: {name}={value!r}')
    return value


def _validate_patterns(name: str, value: object) -> list[str]:
    """Returns a list of regular expressions. Keras would iterate over the characters of one."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    patterns = list(cast(Iterable[object], value)) if is_collection else [value]
    with contextlib.suppress(re.PatternError):
        if all(isinstance(x, str) and re.compile(x) for x in patterns):
            return list(map(str, patterns))
    if value is None:
        return []
    raise ValueError(f"`{name}` must be a list of regular expressions. Received: {name}={value!r}")


_VALIDATORS: Mapping[str, Validator] = {
    **dict.fromkeys(
        ("muon_a", "muon_b", "muon_c"), dataclasses.replace(FINITE, is_constant=True).validate
    ),
    "exclude_embeddings": validate_boolean,
    "exclude_layers": _validate_patterns,
    "matrix_selection": _validate_matrix_selection,
    "ns_steps": POSITIVE_INTEGER.validate,
    "rms_rate": dataclasses.replace(NON_NEGATIVE, is_optional=True, is_constant=True).validate,
}


def _create_rule(weight: WeightIdentity, is_orthogonalized: bool) -> step.RuleSpec:
    if not is_orthogonalized:
        return step.MUON_ADAM
    if (shape := selection.get_matrix_shape(weight)) is None:
        raise ValueError(
            f"Cannot orthogonalize '{weight.path}' of shape {weight.shape}. Expected at least two "
            "axes, none of them empty."
        )
    return dataclasses.replace(step.MUON, matrix_shape=shape)


@register_optimizer
class Muon(FusedOptimizer, HookedMuon):
    """Orthogonalized momentum for hidden matrices, and AdamW for the rest: a fused Keras `Muon`.

    ```
    w -= learning_rate * weight_decay * w
    m = momentum * m + g
    direction = momentum * m + g if nesterov else m
    w -= learning_rate * rms_rate * sqrt(max(rows, columns)) * newton_schulz(direction)
    ```

    Args:
        learning_rate: The step size. Like the other real-valued hyperparameters, it can be a
            number, a variable, a schedule or a callable.
        adam_beta_1: The decay rate of AdamW's first moment.
        adam_beta_2: The decay rate of AdamW's second moment.
        adam_weight_decay: The rate of decoupled weight decay for the weights that take AdamW.
        epsilon: A small constant that keeps AdamW's denominator positive.
        weight_decay: The rate of decoupled weight decay for the orthogonalized weights.
        clipnorm: The maximum norm of each gradient.
        clipvalue: The maximum absolute value of each gradient element.
        global_clipnorm: The maximum norm of all gradients together.
        use_ema: Whether to keep an exponential moving average of the weights.
        ema_momentum: The decay rate of that average.
        ema_overwrite_frequency: If set, the average replaces the weights every this many updates.
        loss_scale_factor: A static factor that `scale_loss` applies and the step divides out.
        gradient_accumulation_steps: If set, each update uses the mean gradient of this many calls.
        name: The optimizer's name.
        exclude_layers: Regular expressions. A weight whose path contains a match takes AdamW.
        exclude_embeddings: Whether embedding tables take AdamW.
        muon_a: The linear coefficient of the Newton-Schulz polynomial, a number.
        muon_b: Its cubic coefficient, a number.
        muon_c: Its quintic coefficient, a number.
        adam_lr_ratio: Scales AdamW's step, but not its weight decay.
        momentum: The decay rate of the momentum of the orthogonalized weights.
        ns_steps: The number of Newton-Schulz steps.
        nesterov: Whether to orthogonalize the Nesterov momentum.
        rms_rate: The size of an element of the update, relative to `learning_rate`: a number. The
            default is about that of AdamW. With `None`, the orthogonal matrix is not scaled.
        matrix_selection: `"auto"` orthogonalizes the kernels of hidden layers, of any rank.
            `"keras"` orthogonalizes every variable of rank 2, as Keras does.
        skip_nonfinite: Whether to skip a step in which a gradient is NaN or infinite.
        lazy: Whether a sparse gradient updates only the rows that it contains, under AdamW.
        state_dtype: `"bfloat16"` or `"int8"` to store the slots in less memory.
        master_weight_bits: The precision of a float16 or bfloat16 weight: 32 with a float32 copy,
            24 with one correction byte, or 16 with stochastic rounding alone.

    Example:

    ```python
    model.compile(optimizer=keras_opt.Muon(3e-3, weight_decay=0.1), loss="mse")
    ```

    Reference:
        Jordan et al., 2024, "Muon: An optimizer for hidden layers in neural networks".
        Liu et al., 2025, "Muon is Scalable for LLM Training".
    """

    SPEC = OptimizerSpec(
        rule=step.MUON,
        rule_hyperparameters={
            "adam_beta_1": BETA,
            "adam_beta_2": BETA,
            "epsilon": NON_NEGATIVE,
            "adam_lr_ratio": NON_NEGATIVE,
            "adam_weight_decay": BASE_HYPERPARAMETERS["weight_decay"],
            "momentum": UNIT_INTERVAL,
        },
        extra_arguments={**BASE_EXTRA_ARGUMENTS, "matrix_selection": "auto"},
        option_attributes=(*INHERITED_OPTIONS, "adam_weight_decay"),
        stock_equivalent_arguments={"matrix_selection": "keras"},
    )

    # The keys of the orthogonalized variables.
    _matrix_keys: frozenset[Hashable] = frozenset()

    def __init__(
        self,
        learning_rate: Hyperparameter = 0.001,
        adam_beta_1: Hyperparameter = 0.9,
        adam_beta_2: Hyperparameter = 0.999,
        adam_weight_decay: Hyperparameter | None = 0.004,
        epsilon: Hyperparameter = 1e-7,
        weight_decay: Hyperparameter | None = 0.004,
        clipnorm: Hyperparameter | None = None,
        clipvalue: Hyperparameter | None = None,
        global_clipnorm: Hyperparameter | None = None,
        use_ema: bool = False,
        ema_momentum: Hyperparameter | None = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: Hyperparameter | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        exclude_layers: str | Sequence[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: float = 3.4445,
        muon_b: float = -4.7750,
        muon_c: float = 2.0315,
        adam_lr_ratio: Hyperparameter = 1,
        momentum: Hyperparameter = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float | None = 0.2,
        *,
        matrix_selection: Literal["auto", "keras"] = "auto",
        skip_nonfinite: bool = False,
        lazy: bool = False,
        state_dtype: StateDType = None,
        master_weight_bits: int = 32,
        **kwargs: object,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            adam_beta_1=adam_beta_1,
            adam_beta_2=adam_beta_2,
            adam_weight_decay=adam_weight_decay,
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
            exclude_layers=exclude_layers,
            exclude_embeddings=exclude_embeddings,
            muon_a=muon_a,
            muon_b=muon_b,
            muon_c=muon_c,
            adam_lr_ratio=adam_lr_ratio,
            momentum=momentum,
            ns_steps=ns_steps,
            nesterov=nesterov,
            rms_rate=rms_rate,
            skip_nonfinite=skip_nonfinite,
            lazy=lazy,
            state_dtype=state_dtype,
            master_weight_bits=master_weight_bits,
            **kwargs,
        )
        self.matrix_selection = matrix_selection

    def _validate_argument(self, name: str, value: object) -> object:
        return _VALIDATORS.get(name, super()._validate_argument)(name, value)

    def _get_rule_flags(self) -> dict[str, bool]:
        return {"nesterov": self.nesterov}

    def _get_newton_schulz(self) -> step.NewtonSchulz:
        coefficients = self.muon_a, self.muon_b, self.muon_c
        return step.NewtonSchulz(coefficients, self.ns_steps, self.rms_rate)

    def _create_step_inputs(
        self, weights: Sequence[WeightState], loss_scale: DynamicLossScale | None
    ) -> StepInputs:
        store, newton_schulz = self.fused_state.store, self._get_newton_schulz()
        if store.newton_schulz != newton_schulz:
            # The plans of eager steps hold the old constants.
            store.newton_schulz, self._plans = newton_schulz, PlanCache()
        return super()._create_step_inputs(weights, loss_scale)

    # The selection.

    def _select_matrices(self, weights: Sequence[WeightIdentity], mode: str) -> list[bool]:
        """Returns whether the arguments select each of `weights`, if `matrix_selection=mode`."""
        selected = _SELECTORS[mode](weights, excludes_embeddings=self.exclude_embeddings)
        return [
            is_selected and not any(re.search(x, weight.path) for x in self.exclude_layers)
            for weight, is_selected in zip(weights, selected, strict=True)
        ]

    def _record_selection(self, weights: list[WeightIdentity]) -> list[bool]:
        """Returns whether each of `weights` is selected, by the arguments or by a loaded config."""
        options = self.fused_state.options
        arguments = {
            "matrix_selection": self.matrix_selection,
            "exclude_embeddings": self.exclude_embeddings,
            "exclude_layers": list(self.exclude_layers),
        }
        flags = self._select_matrices(weights, self.matrix_selection)
        record = selection.RecordedSelection(arguments, weights, flags)
        options.matrix_selection = record.keep_earlier_choices(options.matrix_selection)
        return options.matrix_selection.flags

    def _select_rules(
        self, variables: Sequence[Variable], options: Sequence[ResolvedOptions]
    ) -> list[step.RuleSpec]:
        weights = identify_weights(variables)
        defaults, keys = self._record_selection(weights), set()
        for variable, weight, row, default in zip(
            variables, weights, options, defaults, strict=True
        ):
            is_lazy, choice = row.overrides.get("lazy"), row.overrides.get("orthogonalize")
            if choice and is_lazy:
                raise ValueError(
                    f"'{weight.path}' cannot have both `orthogonalize` and `lazy`, because the "
                    "orthogonalized update changes every row."
                )
            if choice is None:
                choice = default and not is_lazy and selection.get_matrix_shape(weight) is not None
            if choice:
                keys.add(get_variable_key(variable))
        self._matrix_keys = frozenset(keys)
        choices = map(self._ask_orthogonalization_hook, variables)
        rules = list(map(_create_rule, weights, choices, strict=True))
        for row, rule in zip(options, rules, strict=True):
            if rule.matrix_shape is None:
                row.default_names["weight_decay"] = "adam_weight_decay"
        is_stock = self.matrix_selection == "keras"
        stock_flags = defaults if is_stock else self._select_matrices(weights, "keras")
        self.fused_state.store.stock_rules = [
            step.MUON if x else step.MUON_ADAM for x in stock_flags
        ]
        return rules

    def _is_orthogonalized(self, variable: Variable) -> bool:
        weight = self.fused_state.store.get_weight(variable)
        return (
            get_variable_key(variable if weight is None else weight.variable) in self._matrix_keys
        )

    # The fallback path.

    def _update_matrices(
        self, gradient: tf.Tensor, variable: Variable, learning_rate: tf.Tensor, momentum: Variable
    ) -> None:
        shape = self._find_weight(variable).rule.matrix_shape
        assert shape is not None
        self.assign(momentum, momentum * self.momentum + gradient)
        direction = momentum * self.momentum + gradient if self.nesterov else momentum
        rate = tf.cast(learning_rate, variable.dtype)
        # An override of either method expects a single matrix.
        updates = [
            self.lr_adjust(rate * self.zeropower_via_newtonschulz5(matrix, self.ns_steps))
            for matrix in tf.unstack(tf.reshape(direction, shape))
        ]
        self.assign_sub(variable, tf.reshape(tf.stack(updates), variable.shape))

    def lr_adjust(self, x: tf.Tensor) -> tf.Tensor:
        """As in Keras, but for float64 too."""
        return x * self._get_newton_schulz().compute_update_scale(*x.shape[-2:])
