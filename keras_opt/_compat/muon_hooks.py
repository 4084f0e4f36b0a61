"""The private methods of Keras's Muon."""

import keras
import tensorflow as tf

from keras_opt._compat.variables import Variable


class HookedMuon(keras.optimizers.Muon):
    """Overrides Keras's private methods, so that `keras_opt.Muon` names none."""

    def _is_orthogonalized(self, variable: Variable) -> bool:
        raise NotImplementedError

    def _update_matrices(
        self, gradient: tf.Tensor, variable: Variable, learning_rate: tf.Tensor, momentum: Variable
    ) -> None:
        raise NotImplementedError

    def _ask_orthogonalization_hook(self, variable: Variable) -> bool:
        """Returns `_is_orthogonalized`, unless a subclass overrides Keras's name for it."""
        return not self._should_use_adamw(variable)

    def _should_use_adamw(self, variable: Variable) -> bool:
        return not self._is_orthogonalized(variable)

    def _muon_update_step(
        self, gradient: tf.Tensor, variable: Variable, lr: tf.Tensor, m: Variable
    ) -> None:
        self._update_matrices(gradient, variable, lr, m)
