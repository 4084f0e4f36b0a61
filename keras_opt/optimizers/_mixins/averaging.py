"""The use of a fused optimizer's moving averages outside a step."""

import dataclasses
from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from keras_opt._compat.distribute import get_writable_variable
from keras_opt._compat.optimizer_attributes import get_moving_averages, get_trainable_variables
from keras_opt._compat.transient_state import TransientStateOwner
from keras_opt._compat.variables import (
    Variable,
    get_variable_key,
    get_variable_path,
    unwrap_variable,
)
from keras_opt._state.averaged_weights import AveragedWeight, MasteredVariable
from keras_opt._state.schedule_free import IterateAverages
from keras_opt._state.training_weights import TrainingWeights
from keras_opt._state.weight_state import WeightState
from keras_opt.optimizers._mixins.configuration import ConfigurationMixin


def get_averaged_weights(optimizer: keras.Optimizer) -> list[AveragedWeight]:
    """Returns each weight that has a moving average in a fused or stock `optimizer`."""
    if not optimizer.built or not optimizer.use_ema:
        return []
    has_updates = tf.greater(tf.convert_to_tensor(optimizer.iterations), 0)
    if isinstance(optimizer, AveragingMixin):
        is_filled = tf.not_equal(optimizer.fused_state.statistics.has_average, 0)
        pairs = [
            (MasteredVariable(w.variable, w.master), MasteredVariable(w.average, w.average_master))
            for w in optimizer.fused_state.store.weights
            if w.average is not None
        ]
    else:
        is_filled = tf.constant(False)
        variables, averages = get_trainable_variables(optimizer), get_moving_averages(optimizer)
        pairs = [
            (MasteredVariable(variable), MasteredVariable(average))
            for variable, average in zip(variables, averages, strict=True)
            if average is not None
        ]
    return [AveragedWeight(weight, average, has_updates, is_filled) for weight, average in pairs]


def _validate_same_shapes(variables: Sequence[Variable], weights: Sequence[Variable]) -> None:
    reason = "`var_list` has none of the optimizer's variables, so it is matched to them by index"
    if len(variables) != len(weights):
        raise ValueError(
            f"{reason}. The length of model variables ({len(variables)}) to override does not "
            f"match the length of model variables stored in the optimizer ({len(weights)})."
        )
    for variable, weight in zip(variables, weights, strict=True):
        if not unwrap_variable(variable).shape.is_compatible_with(unwrap_variable(weight).shape):
            raise ValueError(
                f"{reason}. '{get_variable_path(variable)}' has shape {variable.shape}, but "
                f"'{get_variable_path(weight)}' has shape {weight.shape}."
            )


class AveragingMixin(ConfigurationMixin, TransientStateOwner):
    """Copies the moving averages to the weights."""

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**kwargs)  # type: ignore[arg-type]
        self.training_weights = TrainingWeights()

    @tf.autograph.experimental.do_not_convert
    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """Assigns to each variable in `var_list` its moving average, under its constraint.

        An average that no update has filled leaves its variable unchanged.

        Args:
            var_list: The variables to write. Those that the optimizer was not built on are ignored,
                unless all are such, as in a clone of the model: then they are matched by index.
        """
        if self.built and (variables := list(var_list)):
            super().finalize_variable_values(variables)

    def get_iterate_averages(self) -> IterateAverages | None:
        """Returns the averages that the rule itself defines, if any. It is not public API."""
        return None

    def _match_final_variables(
        self, variables: Sequence[Variable]
    ) -> tuple[list[tuple[WeightState, MasteredVariable]], bool]:
        """Returns each weight with the variable to write, and whether those belong to a clone."""
        store = self.fused_state.store
        weights: list[WeightState | None] = [store.get_weight(x) for x in variables]
        if not any(weights):
            own_variables = get_trainable_variables(self)
            _validate_same_shapes(variables, own_variables)
            pairs = zip(own_variables, variables, strict=True)
            return [(store.find_weight(own), MasteredVariable(x)) for own, x in pairs], True
        return [
            (weight, MasteredVariable(weight.bind_variable(variable).variable, weight.master))
            for variable, weight in zip(variables, weights, strict=True)
            if weight is not None
        ], False

    def _assign_final_averages(self, variables: Sequence[Variable]) -> None:
        targets, is_clone = self._match_final_variables(variables)
        averaged = {get_variable_key(x.weight.variable): x for x in get_averaged_weights(self)}
        for weight, target in targets:
            if weight.average is None:
                continue
            item = dataclasses.replace(averaged[get_variable_key(weight.variable)], weight=target)
            target.assign_value(item.compute_value())
        if not is_clone:
            self.training_weights.discard_values()

    def _copy_averages_to_weights(self) -> None:
        """The fallback step's `ema_overwrite_frequency`. That step applies the constraints."""
        for weight in self.fused_state.store.weights:
            for variable, average in weight.get_average_pairs():
                get_writable_variable(variable).assign(get_writable_variable(average))
