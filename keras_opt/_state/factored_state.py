"""Relates the state of a factored weight to the variables that stock Adafactor stores."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from keras_opt._state.slot_formats import SlotOrigin, get_slot_origin
from keras_opt._state.weight_state import WeightState
from tf_ops.step import ADAFACTOR, FACTORED_ADAFACTOR, SlotShape

(_VELOCITY,) = ADAFACTOR.slot_names

type Role = tuple[int | None, str]


class ReconstructedVelocity:
    """Takes the place of stock Adafactor's full-size velocity in a list of variables.

    It has no storage. Stock Keras computes the velocity from `rows` and `columns` in every step,
    before it reads it, so an assigned value can be discarded.
    """

    def __init__(self, rows: keras.Variable, columns: keras.Variable) -> None:
        origin = cast(SlotOrigin, get_slot_origin(columns))
        self.slot_origin = dataclasses.replace(
            origin, name=_VELOCITY, slot_shape=SlotShape.PER_ELEMENT
        )
        self.shape, self.dtype = origin.weight_shape, columns.dtype
        self.name = columns.name.removesuffix(origin.name) + _VELOCITY
        self.path = columns.path.removesuffix(origin.name) + _VELOCITY
        self._rows, self._columns = rows, columns

    @property
    def value(self) -> tf.Tensor:
        return tf.constant(self.numpy())

    def numpy(self) -> np.ndarray:
        rows, columns = self._rows.numpy(), self._columns.numpy()
        with np.errstate(all="ignore"):
            means = rows.sum(-1, keepdims=True) / rows.shape[-1]
            # All moments are zero before the first step.
            ratios = np.where(means == 0, 0, rows / means)
            return ratios[..., None] * columns[..., None, :]

    def assign(self, value: npt.ArrayLike) -> None:
        """Discards `value`."""


def insert_reconstructed_velocities(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    """Returns `variables` with a velocity after each column velocity that lacks one."""
    result: list[keras.Variable] = []
    for variable, following in itertools.pairwise([*variables, None]):
        result.append(variable)
        origin = get_slot_origin(variable)
        if origin is None or origin.slot_shape is not SlotShape.PER_COLUMN:
            continue
        next_origin = get_slot_origin(following)
        if next_origin is None or not _is_velocity_of(next_origin, origin):
            result.append(ReconstructedVelocity(result[-2], variable))
    return result


def _is_velocity_of(origin: SlotOrigin, columns: SlotOrigin) -> bool:
    # The members of a `MultiOptimizer` repeat indices, but each starts with shared variables.
    return origin.name == _VELOCITY and origin.weight_index == columns.weight_index


def adapt_placeholders(
    roles: Sequence[Role], weights: Sequence[WeightState], saved_count: int
) -> Sequence[Role]:
    """Returns `roles`, with placeholders added or removed if that makes `saved_count` of them.

    Stock Adafactor lists two unused scalars before the velocity of each vector, unless a loss-scale
    wrapper built it.
    """
    names = FACTORED_ADAFACTOR.slot_names
    vector_roles = {(weight.index, _VELOCITY) for weight in weights if weight.rule == ADAFACTOR}
    removed = [
        (index, name) for index, name in roles if index is not None or not name.endswith(names)
    ]
    added: list[Role] = []
    for role in removed:
        added += [*((None, name) for name in names), role] if role in vector_roles else [role]
    return next((x for x in (roles, removed, added) if len(x) == saved_count), roles)
