"""The classes through which Keras and TensorFlow find an optimizer's state when saving."""

import keras
import tensorflow as tf
from keras.src.saving.keras_saveable import KerasSaveable

from keras_opt._compat.view_variables import ViewAwareVariable


class Saveable(KerasSaveable, tf.Module):
    """A child of an optimizer that both Keras and TensorFlow traverse when saving."""

    def get_graph_variables(self) -> dict[str, tf.Variable]:
        """Returns variables that traced steps capture. SavedModels need them; checkpoints don't."""
        raise NotImplementedError

    def _obj_type(self) -> str:
        return "Operation"

    def _trackable_children(
        self, save_type: str = "checkpoint", **kwargs: object
    ) -> dict[str, object]:
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "checkpoint":
            return children
        # A SavedModel cannot contain Python state.
        return {
            name: child
            for name, child in children.items()
            if not isinstance(child, tf.train.experimental.PythonState)
        } | self.get_graph_variables()


class VariableAlias(ViewAwareVariable):
    """A Keras variable that shares the storage of an existing `tf.Variable`."""

    def __init__(self, variable: tf.Variable, name: str) -> None:
        self._aliased = variable
        shape, dtype = tuple(variable.shape), variable.dtype.name
        super().__init__("zeros", shape, dtype, trainable=False, autocast=False, name=name)

    def _initialize_with_initializer(self, initializer: object) -> None:
        self._initialize(self._aliased)


def get_own_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the list to which Keras appends the variables of `optimizer` itself.

    It omits the variables of inner optimizers, and holds no reference to `optimizer`.
    """
    return optimizer._variables
