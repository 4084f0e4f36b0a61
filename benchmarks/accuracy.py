"""The effect of smaller state and masters on the final loss. This suite measures no time."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras_opt
from benchmarks._report import Row
from benchmarks.memory import STORAGE_CONFIGS, StorageConfig

_SEEDS = range(3)


def _train_transformer(config: StorageConfig, seed: int) -> float:
    from examples import transformer

    return transformer.train_model(keras_opt, config.dtype, 1500, seed, **config.arguments)[-1]


def _train_word_vectors(arguments: Mapping[str, Any], seed: int) -> float:
    from examples import word_embeddings

    return word_embeddings.train_model(3000, seed, **arguments)["loss"]


def _compare_losses(model: str, runs: Mapping[str, Callable[[int], float]]) -> Iterator[Row]:
    """Yields a row for each of `runs`, of which the first is the baseline."""
    baseline: list[float] = []
    for label, train in runs.items():
        losses = [train(seed) for seed in _SEEDS]
        baseline = baseline or losses
        gaps = [loss / reference - 1 for loss, reference in zip(losses, baseline, strict=True)]
        yield {
            "model": model,
            "configuration": label,
            "held-out loss": f"{statistics.mean(losses):.4f}",
            "mean gap": f"{statistics.mean(gaps):+.2%}",
            "worst seed's gap": f"{max(gaps):+.2%}",
        }


def benchmark_accuracy(_: Sequence[str]) -> Iterator[Row]:
    """Final held-out loss over three seeds, and its gap to float32 weights and state"""
    yield from _compare_losses(
        "transformer",
        {label: functools.partial(_train_transformer, x) for label, x in STORAGE_CONFIGS.items()},
    )
    arguments = {
        x: STORAGE_CONFIGS[x].arguments for x in ("float32", "bfloat16 state", "int8 state")
    }
    arguments |= {f"{label}, lazy": {**x, "lazy": True} for label, x in arguments.items()}
    yield from _compare_losses(
        "word vectors",
        {label: functools.partial(_train_word_vectors, x) for label, x in arguments.items()},
    )
