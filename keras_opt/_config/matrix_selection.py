"""Chooses the weights that Muon orthogonalizes, and their division into matrices.

An optimizer sees only variables, so the choice depends on their paths and shapes.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from keras_opt._config.weight_identity import WeightIdentity, match_weights
from tf_ops.step import MatrixShape

_SHARD_SUFFIX = re.compile(r"/part_\d+:0$")
# These apply to a variable's own name.
_KERNEL = re.compile(r"kernel")
_VECTOR_LIKE = re.compile(r"bias|alpha|beta|gamma|scale|offset|norm|position|pos_|encoding|token")
# These apply to the names of a variable and of its layer.
_EMBEDDING = re.compile(r"embedding|_emb(ed)?\b")
_DEPTHWISE = re.compile(r"depthwise")
_EXPERT = re.compile(r"expert")
_ATTENTION_INPUT = re.compile(r"query|key|value|(\b|_)(q|k|v|kv|qkv)_(proj|dense|einsum)")


@dataclasses.dataclass(frozen=True)
class RecordedSelection:
    """The choice that `build` made. Loading repeats it, although paths and neighbors may change.

    Attributes:
        arguments: The optimizer's arguments that decided the choice.
        weights: The weights that it was built on.
        flags: Whether each of them was selected.
    """

    arguments: Mapping[str, object]
    weights: list[WeightIdentity]
    flags: list[bool]

    def keep_earlier_choices(self, earlier: RecordedSelection | None) -> RecordedSelection:
        """Returns a copy with the flags of `earlier`, if that has equal arguments."""
        if earlier is None or earlier.arguments != self.arguments:
            return self
        matches = match_weights(earlier.weights, self.weights, trusts_paths=True)
        flags = [earlier.flags[matches[i]] if i in matches else x for i, x in enumerate(self.flags)]
        return dataclasses.replace(self, flags=flags)


def _get_path(weight: WeightIdentity) -> str:
    """Returns the path in lower case. That of a shard is the path of its whole variable."""
    return _SHARD_SUFFIX.sub("", weight.path.lower())


def _get_local_path(weight: WeightIdentity) -> str:
    """Returns the names of the weight's layer and of the weight, in lower case."""
    return "/".join(_get_path(weight).split("/")[-2:])


def _get_name(weight: WeightIdentity) -> str:
    return _get_path(weight).rpartition("/")[2]


def get_matrix_shape(weight: WeightIdentity) -> MatrixShape | None:
    """Returns the matrices that `weight` is reshaped to, or `None` if its shape allows none."""
    if weight.shape is None or len(weight.shape) < 2 or not all(weight.shape):
        return None
    *leading, last = (size or 0 for size in weight.shape)
    by_last_axis = MatrixShape(1, math.prod(leading), last)
    if len(leading) != 2:
        return by_last_axis
    (first, middle), path = leading, _get_local_path(weight)
    # The first axis counts experts, or heads in Gemma's layout `[heads, width, head_size]`.
    if _EXPERT.search(path) or (_ATTENTION_INPUT.search(path) and first < middle):
        return MatrixShape(first, middle, last)
    by_first_axis = MatrixShape(1, first, middle * last)
    return max(by_last_axis, by_first_axis, key=lambda x: min(x.rows, x.columns))


def _is_depthwise(weight: WeightIdentity) -> bool:
    """Returns whether each filter has one input channel, or one output for each such channel."""
    path, shape = _get_local_path(weight), weight.shape or ()
    has_unit_channels = len(shape) > 2 and 1 in shape[-2:] and not _ATTENTION_INPUT.search(path)
    return has_unit_channels or bool(_DEPTHWISE.search(path))


def _is_linear_map(weight: WeightIdentity) -> bool:
    """Returns whether `weight` looks like a matrix that multiplies a layer's input."""
    name = _get_name(weight)
    if weight.shape is None or len(weight.shape) < 2 or _EMBEDDING.search(_get_local_path(weight)):
        return False
    if _KERNEL.search(name):
        return True
    # A leading 1 broadcasts over the batch.
    return not _VECTOR_LIKE.search(name) and (len(weight.shape) == 2 or weight.shape[0] != 1)


def _is_repeated_block_layer(weight: WeightIdentity, others: Sequence[WeightIdentity]) -> bool:
    """Returns whether one of `others` is the same layer's weight in another numbered block."""

    def get_key(x: WeightIdentity) -> tuple[object, ...]:
        return re.sub(r"\d+", "", _get_path(x)), _get_local_path(x), x.shape

    path, key = _get_path(weight), get_key(weight)
    return any(_get_path(x) != path and get_key(x) == key for x in others)


def _has_output_kernel(weights: Sequence[WeightIdentity], last_map: WeightIdentity) -> bool:
    """Returns whether `last_map` is the output layer, rather than an embedding."""
    # keras-hub keeps an untied output layer in the embedding, and a tied one has no weight.
    is_untied = any(_get_name(x) == "reverse_embeddings" for x in weights)
    return not is_untied and not _is_repeated_block_layer(last_map, weights)


def select_hidden_matrices(
    weights: Sequence[WeightIdentity], *, excludes_embeddings: bool
) -> list[bool]:
    """Returns whether `matrix_selection="auto"` orthogonalizes each of `weights`."""
    is_map = [_is_linear_map(weight) for weight in weights]
    maps = [index for index, flag in enumerate(is_map) if flag]
    if maps and _has_output_kernel(weights, weights[maps[-1]]):
        outputs = maps[-1:]
        if _SHARD_SUFFIX.search((last := weights[maps[-1]]).path):
            outputs = [index for index in maps if _get_path(weights[index]) == _get_path(last)]
        for index in outputs if len(maps) > len(outputs) else ():
            is_map[index] = False

    def is_selected(weight: WeightIdentity, is_hidden_map: bool) -> bool:
        shape = get_matrix_shape(weight)
        if shape is None or min(shape.rows, shape.columns) == 1 or _is_depthwise(weight):
            return False
        return is_hidden_map or (
            not excludes_embeddings and bool(_EMBEDDING.search(_get_local_path(weight)))
        )

    return list(map(is_selected, weights, is_map, strict=True))


def select_keras_matrices(
    weights: Sequence[WeightIdentity], *, excludes_embeddings: bool
) -> list[bool]:
    """Returns whether `keras.optimizers.Muon` orthogonalizes each of `weights`."""
    return [
        len(weight.shape or ()) == 2
        and not (excludes_embeddings and "embedding" in weight.path.lower())
        for weight in weights
    ]
