"""Recognizes embedding tables by name."""

import re

from keras_opt._compat.variables import Variable

# Matches Keras's name for an embedding table, and for the factor that LoRA trains instead of it.
# TensorFlow appends `/part_<index>` to the name of a shard. The `reverse_embeddings` of an untied
# `ReversibleEmbedding` are an output kernel, with a column for each token.
_EMBEDDING_NAME = re.compile(r"(?<!reverse_)embeddings?(_a)?(/part_\d+)?(:0)?$")


def is_embedding_table(variable: Variable) -> bool:
    return _EMBEDDING_NAME.search(variable.name) is not None
