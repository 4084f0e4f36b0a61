"""The callback that evaluates a model with its moving averages."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_opt._compat.callbacks import TFKerasCallbackMixin
from keras_opt._compat.variables import Variable
from keras_opt._compat.wrappers import list_model_optimizers
from keras_opt._state.schedule_free import IterateAverages
from keras_opt._state.training_weights import TRAINING_WEIGHTS_KEY, TrainingWeights
from keras_opt.optimizers._mixins.averaging import get_averaged_weights
from keras_opt.optimizers.base import FusedOptimizer

type Logs = dict[str, float] | None


def _get_training_weights(optimizer: keras.Optimizer) -> TrainingWeights:
    """Returns the optimizer's `TrainingWeights`. A stock optimizer gets one on first use."""
    return vars(optimizer).setdefault(TRAINING_WEIGHTS_KEY, TrainingWeights())


def _has_averages(optimizer: keras.Optimizer | None) -> bool:
    # The stock schedule-free optimizer trains on its average, so it has nothing to swap.
    return getattr(optimizer, "use_ema", False) or (
        isinstance(optimizer, FusedOptimizer)
        and isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW)
    )


def _get_iterate_averages(optimizer: keras.Optimizer) -> IterateAverages | None:
    return optimizer.get_iterate_averages() if isinstance(optimizer, FusedOptimizer) else None


def _swap_in_averages(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> bool:
    """Returns whether the averages were already swapped in."""
    if (averages := _get_iterate_averages(optimizer)) is not None:
        return averages.swap_in_averages(variables)
    weights = get_averaged_weights(optimizer)
    return _get_training_weights(optimizer).swap_in_averages(weights, variables)


def _reverse_swap(optimizer: keras.Optimizer) -> None:
    if (averages := _get_iterate_averages(optimizer)) is not None:
        averages.reverse_swap()
    else:
        _get_training_weights(optimizer).restore_weights(get_averaged_weights(optimizer))


def _constrain_stock_averages(optimizer: keras.Optimizer) -> None:
    """Applies the constraint of each weight that Keras has replaced with its plain average."""
    for item in get_averaged_weights(optimizer):
        if item.weight.variable.constraint is not None and tf.reduce_all(
            item.weight.read_value() == item.average.read_value()
        ):
            item.weight.assign_value(item.compute_value())


class SwapEMAWeights(TFKerasCallbackMixin, keras.callbacks.SwapEMAWeights):
    """Replaces the trainable weights with their moving averages for evaluation and prediction.

    Unlike Keras's callback, it restores the weights and their masters exactly, applies constraints,
    and never swaps in an unfilled average. In `fit`, the averages stay from validation until the
    next epoch, so `EarlyStopping` and `ModelCheckpoint` get the validated weights in any order of
    callbacks. A file saved in that interval also has the training weights, and this callback
    resumes from them.

    With `keras_opt.ScheduleFreeAdamW` it needs no `use_ema`, and swaps in the rule's own averages.

    Args:
        swap_on_epoch: Whether to swap at the end of an epoch without validation too, for the
            callbacks listed after this one. With a stock optimizer, the averages stay after
            validation only if it is true.

    Example:

    ```python
    model.compile(optimizer=keras_opt.AdamW(use_ema=True), loss="mse")
    early_stopping = keras.callbacks.EarlyStopping(restore_best_weights=True)
    model.fit(x, y, validation_split=0.1, callbacks=[early_stopping, keras_opt.SwapEMAWeights()])
    ```
    """

    def __init__(self, swap_on_epoch: bool = False) -> None:
        super().__init__(swap_on_epoch)
        self._reset_flags()

    def _reset_flags(self) -> None:
        self._is_swapped = False
        self._keeps_averages = False
        self._restores_after_inference = False

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # An exception may have ended the previous `fit`.
        self._reset_flags()
        # `BackupAndRestore` may load into these before any other method of this callback runs.
        for optimizer in self._get_optimizers():
            _get_training_weights(optimizer)

    def _get_optimizers(self) -> list[keras.Optimizer]:
        """Returns the model's optimizers that have averages, without their wrappers."""
        return list(filter(_has_averages, list_model_optimizers(self.model)))

    def _swap_in_averages(self) -> bool:
        """Returns whether the averages were already swapped in."""
        if self._is_swapped:
            return True
        if not (optimizers := self._get_optimizers()):
            raise ValueError(
                "SwapEMAWeights must be used when `use_ema=True` is set on the optimizer, or on at "
                "least one inner optimizer of a MultiOptimizer, or with "
                "`keras_opt.ScheduleFreeAdamW`. Received: use_ema=False"
            )
        variables = self.model.trainable_weights
        were_swapped = [_swap_in_averages(optimizer, variables) for optimizer in optimizers]
        self._is_swapped = True
        return any(were_swapped)

    def _restore_weights(self) -> None:
        for optimizer in self._get_optimizers():
            if isinstance(optimizer, FusedOptimizer):
                optimizer.call_when_restored(functools.partial(_reverse_swap, optimizer))
            else:
                _reverse_swap(optimizer)
        self._is_swapped = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._restore_weights()
        # A stock optimizer would drop the training weights when `load_model` creates it.
        are_all_fused = all(isinstance(x, FusedOptimizer) for x in self._get_optimizers())
        self._keeps_averages = self.swap_on_epoch or are_all_fused

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # A custom loop may validate in the middle of an epoch.
        if self._is_swapped:
            self._restore_weights()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.swap_on_epoch:
            self._swap_in_averages()

    def on_train_end(self, logs: Logs = None) -> None:
        for optimizer in self._get_optimizers():
            _get_training_weights(optimizer).discard_values()
            if not isinstance(optimizer, FusedOptimizer):
                _constrain_stock_averages(optimizer)
        self._reset_flags()

    def on_test_begin(self, logs: Logs = None) -> None:
        was_swapped = self._swap_in_averages()
        self._restores_after_inference = not was_swapped and not self._keeps_averages

    def on_test_end(self, logs: Logs = None) -> None:
        if self._restores_after_inference:
            self._restore_weights()

    def on_predict_begin(self, logs: Logs = None) -> None:
        self.on_test_begin(logs)

    def on_predict_end(self, logs: Logs = None) -> None:
        self.on_test_end(logs)
