"""Lets an optimizer decide which values of a `tf.train.Checkpoint` its variables receive.

TensorFlow restores a list by index. The lists of an optimizer are in the order of its trainable
weights, so after a layer is frozen they would give state, and even weights, to the wrong layer.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_opt._compat.variables import Variable

# The names of a Keras optimizer's children. TensorFlow visits `VARIABLES` first.
VARIABLES = "_variables"
TRAINABLE_VARIABLES = "_trainable_variables"
CALL_COUNTER = "_iterations"
MOMENTUM_PRODUCT = "_u_product"


class _Reservation:
    """A placeholder for the object of a node, so that TensorFlow's traversal skips that node."""


@dataclasses.dataclass(frozen=True)
class CheckpointNode:
    """One object in the checkpoint that is being restored."""

    _position: Any

    @property
    def node_id(self) -> int:
        return self._position.proto_id

    def get_children(self) -> dict[str, CheckpointNode]:
        return {
            child.local_name: CheckpointNode(self._position.create_child_position(child.node_id))
            for child in self._position.object_proto.children
        }

    @property
    def has_value(self) -> bool:
        return bool(self._position.object_proto.attributes)

    @property
    def variable_name(self) -> str:
        """The name that the saved `tf.Variable` had, including its name scopes."""
        return self._position.object_proto.attributes[0].full_name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._position.checkpoint.shape_map[self._get_key()])

    @property
    def dtype(self) -> tf.DType:
        return self._position.checkpoint.dtype_map[self._get_key()]

    def _get_key(self) -> str:
        return self._position.object_proto.attributes[0].checkpoint_key

    def read_array(self) -> np.ndarray:
        """Returns the saved value. That of a `PythonState` is its bytes, as uint8."""
        (tensor,) = self._position.value_tensors().values()
        value = tensor.numpy()
        return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)

    def get_bound_object(self) -> object | None:
        """Returns the object that TensorFlow has restored from this node, if any."""
        return self._position.checkpoint.object_by_proto_id.get(self.node_id)

    def list_bound_objects(self) -> list[object]:
        """Returns the objects that TensorFlow has restored from any node of the checkpoint."""
        return list(self._position.checkpoint.object_by_proto_id.values())

    def mark_restored(self, target: Any) -> None:
        """Records for the assertions of the load status that `target` received this node."""
        checkpoint = self._position.checkpoint
        checkpoint.matched_proto_ids.add(self.node_id)
        checkpoint.object_by_proto_id.setdefault(self.node_id, target)
        self.mark_matched([target])

    def mark_matched(self, targets: Iterable[Any]) -> None:
        """Records for the assertions of the load status that `targets` need no further value."""
        checkpoint = self._position.checkpoint
        for target in targets:
            target._maybe_initialize_trackable()
            target._update_uid = checkpoint.restore_uid
            # No node has a negative id.
            checkpoint.object_by_proto_id[-id(target)] = target

    def reserve_nodes(
        self, nodes: Iterable[CheckpointNode], restore: Callable[[], None] | None = None
    ) -> None:
        """Hides `nodes` from the running traversal, and calls `restore` when it has finished."""
        checkpoint, reservation = self._position.checkpoint, _Reservation()
        node_ids = {node.node_id for node in nodes} - set(checkpoint.object_by_proto_id)
        checkpoint.object_by_proto_id.update(dict.fromkeys(node_ids, reservation))
        # A traversal ends with one call of this method, which restores the values that it found.
        restore_saveables = checkpoint.restore_saveables

        def finish_traversal(*args: object, **kwargs: object) -> object:
            vars(checkpoint).pop("restore_saveables", None)
            result = restore_saveables(*args, **kwargs)
            for node_id in node_ids:
                if checkpoint.object_by_proto_id.get(node_id) is reservation:
                    del checkpoint.object_by_proto_id[node_id]
            if restore is not None:
                restore()
            return result

        checkpoint.restore_saveables = finish_traversal


@dataclasses.dataclass
class _PositionListener:
    """Replaces the list in which TensorFlow keeps the positions of a missing child."""

    append: Callable[[Any], None]


# A save visits each object several times, and must get the same children.
_lists_without_shards: weakref.WeakKeyDictionary[keras.Optimizer, object] = (
    weakref.WeakKeyDictionary()
)


def _is_redundant_shard(weight: Variable) -> bool:
    """Returns whether `weight` is a shard, which a checkpoint also stores in its whole variable.

    A half-precision shard is needed, because its master may be stored as a correction to it.
    """
    return hasattr(weight, "_sharded_container") and weight.dtype in (tf.float32, tf.float64)


class CheckpointAware(keras.Optimizer):
    """An optimizer that is told when an eager restore reaches it."""

    def _begin_restore(self, node: CheckpointNode) -> None:
        """Is called with this optimizer's node, before TensorFlow visits its children."""
        raise NotImplementedError

    def _trackable_children(
        self, save_type: str = "checkpoint", **kwargs: object
    ) -> dict[str, object]:
        children = super()._trackable_children(save_type, **kwargs)
        weights = self._trainable_variables
        if save_type == "checkpoint" and any(map(_is_redundant_shard, weights)):
            items = [tf.Module() if _is_redundant_shard(x) else x for x in weights]
            saved_list = tf.__internal__.tracking.wrap(items)
            children[TRAINABLE_VARIABLES] = _lists_without_shards.setdefault(self, saved_list)
        return children

    def _lookup_dependency(
        self, name: str, cached_dependencies: Mapping[str, object] | None = None
    ) -> object:
        # Only a restore passes `cached_dependencies`. It reveals its state to no hook other than
        # the list of a child that is missing.
        if name != VARIABLES or cached_dependencies is None or not tf.executing_eagerly():
            return super()._lookup_dependency(name, cached_dependencies)

        def receive_position(position: Any) -> None:
            del self._deferred_dependencies[name]
            bound_objects = position.checkpoint.object_by_proto_id
            node_id = next(i for i, bound in bound_objects.items() if bound is self and i >= 0)
            self._begin_restore(CheckpointNode(position.create_child_position(node_id)))

        self._deferred_dependencies[name] = _PositionListener(receive_position)
        return None


def get_variable_attributes(optimizer: keras.Optimizer) -> dict[str, list[Variable]]:
    """Returns the variables in each attribute of `optimizer` that is one or is a list of them."""
    return {
        name: [
            x
            for x in (value if isinstance(value, list) else [value])
            if isinstance(x, keras.Variable)
        ]
        for name, value in vars(optimizer).items()
    }
