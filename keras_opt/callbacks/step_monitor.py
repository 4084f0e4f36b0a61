"""The callback that logs each step and stops a run that cannot progress."""

import math
import warnings
from collections.abc import Mapping
from typing import cast

import keras
import numpy as np
import tensorflow as tf

from keras_opt._compat.callbacks import TFKerasCallbackMixin
from keras_opt._compat.fit_logs import LogExtension
from keras_opt._compat.optimizer_attributes import get_call_counter
from keras_opt._compat.variables import get_variable_path
from keras_opt._compat.wrappers import (
    get_member_optimizers,
    has_pending_members,
    unwrap_adapter,
    unwrap_loss_scale,
)
from keras_opt._config.constraints import POSITIVE_INTEGER
from keras_opt.loss_scale import LossScaleOptimizer
from keras_opt.optimizers.base import FusedOptimizer

type Logs = dict[str, float]


class _SkipTracker:
    """Polls the counters of one optimizer.

    Attributes:
        consecutive_skips: The number of consecutive steps that were skipped at the minimum loss
            scale, or without a loss scale.
    """

    def __init__(self, label: str, optimizer: keras.Optimizer) -> None:
        self._label = label
        self._inner = unwrap_loss_scale(optimizer)
        self._optimizer = optimizer
        # The optimizers that have `grad_norm` and `skipped_steps`.
        self._sources = get_member_optimizers(optimizer)
        if not all(isinstance(x, FusedOptimizer | LossScaleOptimizer) for x in self._sources):
            raise TypeError(
                f"StepMonitor needs keras_opt optimizers. Received{label and f' for {label!r}'}: "
                f"{self._inner!r}. For a model that has several, pass "
                "`optimizers={name: optimizer}`."
            )
        self.consecutive_skips = 0
        self.reset_baseline()

    def reset_baseline(self) -> None:
        """Rereads the counters, which may have changed between steps, as by restoring a backup."""
        self._scale = self._read_scale()
        self._call_count, self._skip_count = self._read_counts()

    def record_step(self) -> None:
        old_scale, scale = self._scale, self._read_scale()
        call_count, skip_count = self._read_counts()
        if call_count != self._call_count:
            self.consecutive_skips = 0
        elif old_scale is None or old_scale <= np.float32(self._optimizer.min_scale):
            self.consecutive_skips += skip_count - self._skip_count
        self._scale, self._call_count, self._skip_count = scale, call_count, skip_count

    def get_logs(self) -> Logs:
        logs = {"grad_norm": math.hypot(*(float(x.grad_norm.numpy()) for x in self._sources))}
        if self._scale is not None:
            logs["loss_scale"] = self._scale
        logs["skipped_steps"] = self._skip_count
        prefix = f"{self._label}_" if self._label else ""
        return {prefix + name: value for name, value in logs.items()}

    def describe_skips(self) -> str:
        scale = (
            "with no loss scale" if self._scale is None else f"at a loss scale of {self._scale:g}"
        )
        name = self._label or self._inner.name
        return f"optimizer '{name}' skipped {self.consecutive_skips} steps in a row {scale}"

    def _read_scale(self) -> float | None:
        if self._optimizer is self._inner:
            return None
        return float(self._optimizer.dynamic_scale.numpy())

    def _read_counts(self) -> tuple[int, int]:
        """Returns the number of calls that were not skipped, and the number that were."""
        skip_count = max(int(source.skipped_steps.numpy()) for source in self._sources)
        # A member of a `MultiOptimizer` that has no variables is never built or called.
        members = [x for x in get_member_optimizers(self._inner) if x.built]
        return min((int(get_call_counter(x).numpy()) for x in members), default=0), skip_count


class StepMonitor(TFKerasCallbackMixin, keras.callbacks.Callback):
    """Logs `grad_norm`, `loss_scale` and `skipped_steps`, and stops a run that only skips.

    In `fit`, every other callback receives these logs, whatever the order of the callbacks. In
    `tf_keras`, only those that follow this one do.

    Args:
        optimizers: A dict of named optimizers, for a model that has several. Their logs are named
            `<name>_grad_norm` and so on. It defaults to the model's optimizer.
        patience: The number of consecutive skipped steps, at the minimum loss scale or without a
            loss scale, after which training stops.

    Attributes:
        stop_reason: Why it stopped training, or `None`.
    """

    NEEDS_TRAIN_BATCH_HOOKS = True

    def __init__(
        self, optimizers: Mapping[str, keras.Optimizer] | None = None, *, patience: int = 20
    ) -> None:
        super().__init__()
        if optimizers is not None and not isinstance(optimizers, Mapping):
            raise TypeError(
                f"`optimizers` must be a dict of named optimizers. Received: {optimizers!r}"
            )
        self._optimizers = optimizers
        self.patience = cast(int, POSITIVE_INTEGER.validate("patience", patience))
        self.stop_reason: str | None = None
        self._trackers: list[_SkipTracker] = []
        self._log_extension: LogExtension | None = None
        self._is_step_recorded = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        model = self.model
        optimizers = self._optimizers or {"": model.optimizer}
        is_pending = has_pending_members(unwrap_loss_scale(model.optimizer))
        if is_pending and model.built and not self._optimizers:
            # A `MultiOptimizer` may select its members in `build`.
            model.optimizer.build(model.trainable_variables)
        self._trackers = [_SkipTracker(label, unwrap_adapter(x)) for label, x in optimizers.items()]
        if isinstance(model, keras.Model):
            self._log_extension = LogExtension(model, self._record_step)
        self.stop_reason = None

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        for tracker in self._trackers:
            tracker.reset_baseline()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._log_extension is not None:
            self._log_extension.extend_next_step()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        # A custom training loop calls the callbacks, but not `model.train_function`.
        if not self._is_step_recorded:
            step_logs = self._record_step()
            if logs is not None:
                logs.update(step_logs)
        self._is_step_recorded = False

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None:
            logs.update(self._get_logs())

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._log_extension is not None:
            self._log_extension.restore_model()
            self._log_extension = None

    def _record_step(self) -> Logs:
        self._is_step_recorded = True
        for tracker in self._trackers:
            tracker.record_step()
            if tracker.consecutive_skips >= self.patience and self.stop_reason is None:
                self._stop_training(tracker)
        return self._get_logs()

    def _get_logs(self) -> Logs:
        return {k: v for tracker in self._trackers for k, v in tracker.get_logs().items()}

    def _stop_training(self, tracker: _SkipTracker) -> None:
        nonfinite_paths = [
            get_variable_path(weight)
            for weight in self.model.weights
            if keras.backend.is_float_dtype(weight.dtype)
            and not tf.reduce_all(tf.math.is_finite(weight))
        ]
        advice = (
            "These weights are no longer finite, which no optimizer can undo: "
            f"{', '.join(nonfinite_paths)}. Restore a checkpoint, and look for NaN or infinity in "
            "the data."
            if nonfinite_paths
            else "All weights are finite, so look for NaN or infinity in the data and the loss."
        )
        self.stop_reason = (
            f"StepMonitor stopped training: {tracker.describe_skips()}, because the gradients were "
            f"not finite. {advice}"
        )
        self.model.stop_training = True
        warnings.warn(self.stop_reason, RuntimeWarning, stacklevel=2)
