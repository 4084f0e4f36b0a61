"""Holds the values that training continues from while the weights hold their moving averages."""

import base64
import collections
import hashlib
import io
from collections.abc import Iterator, MutableMapping, Sequence

import numpy as np
import tensorflow as tf

from keras_opt._compat.transient_state import TransientState
from keras_opt._compat.variables import Variable, get_variable_key
from keras_opt._state.averaged_weights import AveragedWeight

# The optimizer's attribute, and therefore the key in Keras files and checkpoints.
TRAINING_WEIGHTS_KEY = "training_weights"


def _iterate_with_keys(weights: Sequence[AveragedWeight]) -> Iterator[tuple[str, AveragedWeight]]:
    """Yields each weight with its stored key: its average's digest, and an index among equals.

    The key follows a weight through saving and loading, and stops matching after any step that
    changes the average, so a stale value is never restored.
    """
    counts: collections.Counter[str] = collections.Counter()
    for item in weights:
        average = np.asarray(item.average.read_value(), order="C")
        digest = hashlib.sha256(str(average.shape).encode())
        digest.update(average.data)
        prefix = digest.hexdigest()
        yield f"{prefix}_{counts[prefix]}", item
        counts[prefix] += 1


class _SavedValues(tf.train.experimental.PythonState):
    """The arrays in `values`, as a Base64-encoded `.npz` archive."""

    def __init__(self, values: dict[str, np.ndarray]) -> None:
        self._values = values

    def serialize(self) -> str:
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **self._values)
        return base64.b64encode(archive.getbuffer()).decode()

    def deserialize(self, string_value: str | bytes) -> None:
        self._values.clear()
        self._values.update(np.load(io.BytesIO(base64.b64decode(string_value))))


class TrainingWeights(TransientState):
    """Swaps the averages into the weights and out again, in eager mode.

    The averages are never written. The displaced values stay in host memory and are saved with the
    optimizer, so a file has the averages as its weights and still resumes exactly.
    """

    def __init__(self) -> None:
        self._values: dict[str, np.ndarray] = {}
        self._checkpoint_state = _SavedValues(self._values)

    def swap_in_averages(
        self, weights: Sequence[AveragedWeight], variables: Sequence[Variable]
    ) -> bool:
        """Assigns their averages to those of the optimizer's `weights` that are in `variables`.

        Returns:
            Whether the averages were already swapped in.
        """
        was_swapped = self.restore_weights(weights)
        selected_keys = set(map(get_variable_key, variables))
        for key, item in _iterate_with_keys(weights):
            if item.has_updates and get_variable_key(item.weight.variable) in selected_keys:
                self._values[key] = np.asarray(item.weight.read_value().numpy())
                item.weight.assign_value(item.compute_value())
        return was_swapped

    def restore_weights(self, weights: Sequence[AveragedWeight]) -> bool:
        """Reverses the swap, and returns whether there was one.

        As with a master, an element that was assigned in the meantime keeps its new value.
        """
        if self.is_empty():
            return False
        was_swapped = False
        for key, item in _iterate_with_keys(weights):
            if key not in self._values:
                continue
            was_swapped, weight = True, item.weight
            current, saved = weight.read_value(), self._values[key]
            is_unchanged = tf.equal(
                weight.cast_to_variable_dtype(current),
                weight.cast_to_variable_dtype(item.compute_value(tf.constant(saved))),
            )
            weight.assign_value(tf.where(is_unchanged, saved, current))
        self.discard_values()
        return was_swapped

    def discard_values(self) -> None:
        """Makes the swap permanent."""
        self._values.clear()

    def is_empty(self) -> bool:
        return not self._values

    def get_checkpoint_state(self) -> tf.train.experimental.PythonState:
        return self._checkpoint_state

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        for key, value in self._values.items():
            store[key] = value

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        self._values.clear()
        keys = list(store.keys())
        self._values.update({key: np.asarray(store[key]) for key in keys})
