"""What `tf_keras` requires of a callback, beyond the methods of a Keras 3 callback."""

from typing import ClassVar


class TFKerasCallbackMixin:
    """Tells `tf_keras` which batch hooks to call. It waits for each step that has a hook."""

    NEEDS_TRAIN_BATCH_HOOKS: ClassVar[bool] = False

    def _implements_train_batch_hooks(self) -> bool:
        return self.NEEDS_TRAIN_BATCH_HOOKS

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False
