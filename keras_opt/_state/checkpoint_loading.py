"""Restores an optimizer's state from a `tf.train.Checkpoint`.

A weight is identified through the object graph: the optimizer's saved list of weights refers to the
same nodes as the model's layers. This also holds for checkpoints of stock Keras and of format 1.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from keras_opt._compat import checkpoints
from keras_opt._compat.adafactor import FACTOR_LISTS
from keras_opt._compat.checkpoints import CheckpointNode
from keras_opt._compat.variables import Variable, get_variable_key
from keras_opt._config.weight_identity import Matches, get_shape, identify_weights, match_weights
from keras_opt._state import restoration, serialization
from keras_opt._state.master_weights import apply_correction
from keras_opt._state.restoration import Correspondence, RestorePlan
from keras_opt._state.saved_state import SavedState, StateKey, get_role, number_keys
from keras_opt._state.serialization import FusedState, PendingState
from keras_opt._state.slot_formats import Int8Format, get_int8_format, get_slot_origin
from keras_opt._state.slot_store import MOMENTUM_PRODUCT
from keras_opt._state.stock_keys import find_stock_keys
from keras_opt._state.variable_values import LazyValue, assign_value


@dataclasses.dataclass(frozen=True)
class _NodeValue(LazyValue):
    """The value of `node`."""

    node: CheckpointNode


def _describe_node(node: CheckpointNode) -> _NodeValue:
    return _NodeValue(node.shape, node.dtype == tf.int8, node.read_array, node)


def _get_items(node: CheckpointNode | None) -> dict[int, CheckpointNode]:
    """Returns the elements of a saved list by index, omitting those that were `None`."""
    children = {} if node is None else node.get_children()
    return {int(name): child for name, child in children.items() if name.isdigit()}


def _get_extra_nodes(optimizer: CheckpointNode) -> dict[str, CheckpointNode]:
    """Returns the nodes of the values in `FusedState`, by the keys that a Keras file uses."""
    children, nodes = optimizer.get_children(), {}
    if (product := children.get(checkpoints.MOMENTUM_PRODUCT)) is not None:
        nodes[MOMENTUM_PRODUCT] = product
    if (fused_state := children.get(serialization.FUSED_STATE_KEY)) is not None:
        for name, child in fused_state.get_children().items():
            nodes |= {name: child} if child.has_value else child.get_children()
    return {key: node for key, node in nodes.items() if node.has_value}


def _get_variable_nodes(optimizer: CheckpointNode) -> list[CheckpointNode]:
    """Returns the nodes of those of Keras's variables that were saved with a value."""
    nodes = _get_items(optimizer.get_children()[checkpoints.VARIABLES]).values()
    return [node for node in nodes if node.has_value]


def _get_state_children(optimizer: CheckpointNode) -> dict[str, CheckpointNode]:
    """Returns the children that are one of Keras's variables or a container of them."""
    children = optimizer.get_children()
    node_ids = {node.node_id for node in _get_items(children[checkpoints.VARIABLES]).values()}

    def is_state(name: str, node: CheckpointNode) -> bool:
        members = [node] if node.has_value else list(node.get_children().values())
        # Keras does not list the placeholders of a wrapped Adafactor.
        combine = any if name in FACTOR_LISTS else all
        is_listed = bool(members) and combine(member.node_id in node_ids for member in members)
        return is_listed or name == checkpoints.MOMENTUM_PRODUCT

    return {name: node for name, node in children.items() if is_state(name, node)}


def list_reserved_nodes(optimizer: CheckpointNode, *, is_wrapper: bool) -> list[CheckpointNode]:
    """Returns the children of `optimizer` that TensorFlow must leave to this module."""
    names = checkpoints.TRAINABLE_VARIABLES, serialization.FUSED_STATE_KEY
    nodes = [node for name, node in optimizer.get_children().items() if name in names]
    return nodes if is_wrapper else [*nodes, *_get_state_children(optimizer).values()]


def _read_corrected_value(stored: CheckpointNode, correction: CheckpointNode) -> np.ndarray:
    return np.asarray(
        apply_correction(*map(tf.constant, (stored.read_array(), correction.read_array())))
    )


def _decode_corrections(optimizer: CheckpointNode, saved: SavedState) -> SavedState:
    """Presents each int8 master as a float32 one, which loads under any `master_weight_bits`."""
    if saved.manifest is None:
        return saved
    weights = _get_items(optimizer.get_children().get(checkpoints.TRAINABLE_VARIABLES))
    stored_nodes = {serialization.get_master_key("master", i): x for i, x in weights.items()}
    for key, node in zip(saved.manifest.keys, _get_variable_nodes(optimizer), strict=False):
        if key.name == "average" and key.weight_index is not None:
            stored_nodes[serialization.get_master_key("average_master", key.weight_index)] = node
    extras = dict(saved.extras)
    for name, value in saved.extras.items():
        if isinstance(value, _NodeValue) and value.is_int8 and name in stored_nodes:
            read = functools.partial(_read_corrected_value, stored_nodes[name], value.node)
            extras[name] = dataclasses.replace(value, is_int8=False, read=read)
    return dataclasses.replace(saved, extras=extras)


def _read_state(optimizer: CheckpointNode) -> SavedState:
    children = optimizer.get_children()
    extras = {key: _describe_node(node) for key, node in _get_extra_nodes(optimizer).items()}
    return SavedState(
        variables=[_describe_node(node) for node in _get_variable_nodes(optimizer)],
        extras=extras,
        manifest=serialization.read_manifest(extras),
        # The counter is called "adam/iteration".
        optimizer_name=["", *children[checkpoints.CALL_COUNTER].variable_name.split("/")][-2],
    )


def _infer_keys(
    optimizer: CheckpointNode, attributes: Mapping[str, Sequence[Variable]], state: FusedState
) -> list[StateKey | None]:
    """Returns the key of each saved variable, from the attribute that holds it in both objects."""
    roles: dict[int, tuple[int | None, str]] = {}
    children = _get_state_children(optimizer)
    nodes = _get_variable_nodes(optimizer)
    for name, child in children.items():
        if name == checkpoints.VARIABLES or not attributes.get(name):
            continue
        weight_index, role = get_role(
            next(filter(get_slot_origin, attributes[name]), attributes[name][0])
        )
        if child.has_value:
            roles[child.node_id] = None, role
        elif weight_index is not None:
            roles |= {item.node_id: (index, role) for index, item in _get_items(child).items()}
    if len(nodes) == len(variables := state.layout.list_file_variables()):
        # A subclass can keep a variable elsewhere than in an attribute or a list, and the lists of
        # stock Adafactor are saved empty.
        known_names = {name for _, name in roles.values()}
        for node, variable in zip(nodes, variables, strict=True):
            if (position_role := get_role(variable))[1] not in known_names:
                roles.setdefault(node.node_id, position_role)
    keys = iter(number_keys(roles[node.node_id] for node in nodes if node.node_id in roles))
    return [next(keys) if node.node_id in roles else None for node in nodes]


def _match_weights(
    optimizer: CheckpointNode, saved: SavedState, weights: Sequence[Variable]
) -> tuple[Matches, list[tuple[Variable, CheckpointNode]]]:
    """Returns the matches, and the matched weights that only the optimizer's list leads to."""
    variable_types = keras.Variable | tf.Variable
    nodes = _get_items(optimizer.get_children().get(checkpoints.TRAINABLE_VARIABLES))
    saved_indices = {
        get_variable_key(bound): index
        for index, node in nodes.items()
        if isinstance(bound := node.get_bound_object(), variable_types)
    }
    keys = [get_variable_key(weight) for weight in weights]
    matches = {i: saved_indices[key] for i, key in enumerate(keys) if key in saved_indices}

    restored = optimizer.list_bound_objects()
    restored_keys = {get_variable_key(x) for x in restored if isinstance(x, variable_types)}
    unbound = [index for index, key in enumerate(keys) if key not in restored_keys]
    candidates = [i for i, node in nodes.items() if node.get_bound_object() is None]
    unbound_matches = {}
    if saved.manifest is not None:
        identities = identify_weights([weights[index] for index in unbound])
        saved_identities = [saved.manifest.weights[index] for index in candidates]
        unbound_matches = match_weights(saved_identities, identities)
    elif [get_shape(weights[i]) for i in unbound] == [nodes[i].shape for i in candidates]:
        unbound_matches = {index: index for index in range(len(unbound))}
    unbound_matches = {unbound[i]: candidates[j] for i, j in unbound_matches.items()}
    return matches | unbound_matches, [(weights[i], nodes[j]) for i, j in unbound_matches.items()]


def _validate_packing(plan: RestorePlan) -> None:
    for variable, value in plan.loaded:
        if isinstance(get_int8_format(variable), Int8Format) and not value.is_int8:
            raise ValueError(
                f"Cannot restore '{variable.path}', which is int8, from a checkpoint with another "
                "`state_dtype`. Convert the state through a `.weights.h5` file."
            )


def _record_plan(optimizer: CheckpointNode, plan: RestorePlan) -> None:
    """Tells the load status what was restored. State that starts afresh stays unmatched."""
    for variable, value in plan.loaded:
        if isinstance(value, _NodeValue):
            value.node.mark_restored(variable)
    optimizer.mark_matched(plan.defaulted)


def _record_auxiliary_objects(optimizer: CheckpointNode, state: FusedState) -> None:
    """Tells the load status about the objects that a `RestorePlan` does not list."""
    nodes = _get_extra_nodes(optimizer)
    texts = {
        serialization.MANIFEST_KEY: state.manifest,
        serialization.EXCLUSIONS_KEY: state.exclusions,
    }
    for key, target in texts.items():
        if target is not None:
            optimizer.mark_matched([target])
            if key in nodes:
                nodes[key].mark_restored(target)
    # A wrapped Nadam has two nodes for its scalar: the Keras variable and the one inside it.
    product_node = optimizer.get_children().get(checkpoints.MOMENTUM_PRODUCT)
    if product_node is not None and MOMENTUM_PRODUCT in state.store.scalars:
        product_node.mark_restored(state.store.scalars[MOMENTUM_PRODUCT])


def restore_optimizer(
    optimizer: CheckpointNode,
    state: FusedState,
    attributes: Mapping[str, Sequence[Variable]],
    name: str,
    *,
    is_built: bool,
    loaded_count: int = 0,
) -> None:
    """Restores the variables that exist. Before `build`, it keeps the rest as pending state.

    Args:
        optimizer: The saved optimizer.
        state: The state of the optimizer to restore.
        attributes: The variables in each of that optimizer's attributes.
        name: That optimizer's name.
        is_built: Whether it is built.
        loaded_count: The `PendingState.loaded_count` if `build` is the caller.
    """
    saved = _decode_corrections(optimizer, _read_state(optimizer))
    matches, unbound_weights = _match_weights(optimizer, saved, state.options.variables)
    if saved_class := restoration.find_other_rule(saved, state, name):
        if not loaded_count:
            restoration.warn_other_rule(saved_class, state, name)
        plan = restoration.restore_masters(saved, state, matches)
    else:
        keys = (
            saved.manifest.keys
            if saved.manifest
            else find_stock_keys(saved, state) or _infer_keys(optimizer, attributes, state)
        )
        correspondence = Correspondence(keys, matches)
        plan = restoration.plan_restore(saved, state, correspondence, loaded_count)
        _validate_packing(plan)
        if loaded_count and not _get_items(
            optimizer.get_children().get(checkpoints.TRAINABLE_VARIABLES)
        ):
            # The saved optimizer was not built either, so no state is missing.
            plan.reset.clear()
        restoration.execute_restore(plan, saved, state, correspondence, name)
        _record_auxiliary_objects(optimizer, state)
    _record_plan(optimizer, plan)
    # As in Keras, a built optimizer restores its weights too, and a later `build` does not.
    for weight, node in () if loaded_count else unbound_weights:
        if node.has_value:
            assign_value(weight, _describe_node(node))
            node.mark_restored(weight)
    if not is_built:
        state.layout.pending = PendingState(
            saved, len(state.layout.variables), optimizer, bool(saved_class)
        )


def restore_wrapper(wrapper: CheckpointNode, state: FusedState) -> None:
    """Restores the `FusedState` of a wrapper whose inner optimizer is not fused."""
    extras = {key: _describe_node(node) for key, node in _get_extra_nodes(wrapper).items()}
    plan = restoration.plan_statistics(extras, state)
    plan.execute()
    _record_plan(wrapper, plan)
