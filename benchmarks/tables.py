"""Embedding tables: sparse Adagrad against that of `tf_keras`, and the accuracy of `rowwise`."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

import keras_opt
from benchmarks._optimizer_steps import Step, compile_for_mode, create_fit_step
from benchmarks._report import Row, format_milliseconds, format_speedup
from benchmarks._timing import measure_medians

_WIDTH = 32
_ROWWISE_BY_NAME = {"ours": False, "ours, row-wise": True}
# Each optimizer with its learning rates. Adagrad's default initial accumulator is far above the
# squared gradients of the word vectors, and would hide the difference between the two forms.
_ACCURACY_CASES: dict[str, tuple[Callable[..., keras.Optimizer], list[float]]] = {
    "Adam": (keras_opt.Adam, [0.005, 0.01, 0.02]),
    "Adagrad": (
        functools.partial(keras_opt.Adagrad, initial_accumulator_value=0.0, epsilon=1e-10),
        [0.07, 0.14, 0.28],
    ),
}


class _Optimizer(Protocol):
    def apply_gradients(self, pairs: list[tuple[tf.IndexedSlices, tf.Variable]], /) -> object: ...


def _create_legacy_adagrad() -> _Optimizer:
    import tf_keras

    return tf_keras.optimizers.legacy.Adagrad()


def _sample_indices(row_count: int, shape: tuple[int, int], distribution: str) -> np.ndarray:
    """Returns uniform indices, or skewed ones whose ranks follow Zipf's law."""
    rng = np.random.default_rng(0)
    if distribution == "uniform":
        return rng.integers(row_count, size=shape, dtype="int32")
    return rng.permutation(row_count).astype("int32")[rng.zipf(1.1, shape) % row_count]


def _create_optimizer_step(
    optimizer: _Optimizer, tables: Sequence[tf.Variable], indices: np.ndarray
) -> Step:
    """Returns a step that takes the next of several batches, so that few rows are in a cache."""
    batch_size = indices.shape[1]
    values = tf.Variable(tf.random.normal([batch_size, _WIDTH]))
    batches, counter = tf.Variable(indices), tf.Variable(0)

    def run_step() -> None:
        start = counter.assign_add(len(tables)) % (len(indices) - len(tables))
        gradients = [
            tf.IndexedSlices(values.value(), row_indices, tf.constant([*tables[0].shape]))
            for row_indices in tf.unstack(batches[start : start + len(tables)], len(tables))
        ]
        optimizer.apply_gradients(list(zip(gradients, tables, strict=True)))

    return compile_for_mode("graph", run_step)


def _compare_with_legacy(steps: dict[str, Step]) -> Row:
    timings = measure_medians(steps)
    legacy = timings.pop("legacy")
    return {"legacy, ms": format_milliseconds(legacy)} | {
        name: f"{format_milliseconds(seconds)} ms, {format_speedup(legacy, seconds)}"
        for name, seconds in timings.items()
    }


def benchmark_tables(_: Sequence[str]) -> Iterator[Row]:
    """Adagrad alone on tables of width 32, against `tf_keras.optimizers.legacy.Adagrad` (graph)"""
    for table_count, row_count in (1, 500_000), (26, 100_000):
        optimizers = {"legacy": _create_legacy_adagrad()}
        optimizers |= {name: keras_opt.Adagrad(rowwise=x) for name, x in _ROWWISE_BY_NAME.items()}
        tables = {
            name: [
                tf.Variable(tf.ones([row_count, _WIDTH]), name="embeddings")
                for _ in range(table_count)
            ]
            for name in optimizers
        }
        for count, distribution in itertools.product([1024, 4096, 32_768], ["uniform", "skewed"]):
            indices = _sample_indices(row_count, (table_count + 61, count), distribution)
            steps = {
                name: _create_optimizer_step(optimizer, tables[name], indices)
                for name, optimizer in optimizers.items()
            }
            yield {
                "tables": f"{table_count} of {row_count:,} rows",
                "indices each": f"{count:,} {distribution}",
                **_compare_with_legacy(steps),
            }


def _create_recommender_step(
    optimizer: _Optimizer, indices: np.ndarray, row_count: int, *, is_legacy: bool
) -> Step:
    import tf_keras

    library = tf_keras if is_legacy else keras
    layers = library.layers
    inputs = [library.Input((), dtype="int32") for _ in indices]
    hidden = layers.Concatenate()([layers.Embedding(row_count, _WIDTH)(x) for x in inputs])
    model = library.Model(inputs, layers.Dense(1)(layers.Dense(64, "relu")(hidden)))
    model.compile(optimizer, "mse", jit_compile=False)
    return create_fit_step(model, (tuple(indices), np.ones((indices.shape[1], 1), "float32")))


def benchmark_recommender(_: Sequence[str]) -> Iterator[Row]:
    """A whole `fit` step with Adagrad, against `tf_keras` with its legacy optimizer (graph)"""
    for table_count, row_count, count in (8, 200_000, 1024), (26, 100_000, 4096):
        for distribution in "uniform", "skewed":
            task = _sample_indices(row_count, (table_count, count), distribution), row_count
            steps = {
                "legacy": _create_recommender_step(_create_legacy_adagrad(), *task, is_legacy=True)
            }
            for name, rowwise in _ROWWISE_BY_NAME.items():
                optimizer = keras_opt.Adagrad(rowwise=rowwise)
                steps[name] = _create_recommender_step(optimizer, *task, is_legacy=False)
            yield {
                "tables": f"{table_count} of {row_count:,} rows",
                "indices each": f"{count:,} {distribution}",
                **_compare_with_legacy(steps),
            }


def _measure_accuracy(name: str, *, rowwise: bool) -> Row:
    from examples import word_embeddings

    optimizer_class, rates = _ACCURACY_CASES[name]
    train = functools.partial(
        word_embeddings.train_model, optimizer_class=optimizer_class, lazy=True, rowwise=rowwise
    )
    sweep = {rate: train(3000, 0, learning_rate=rate) for rate in rates}
    best_rate = min(rates, key=lambda rate: sweep[rate]["loss"])
    results = [sweep[best_rate], *(train(3000, seed, learning_rate=best_rate) for seed in (1, 2))]
    return {
        "optimizer": f"{name}, row-wise" if rowwise else name,
        "first seed, by rate": ", ".join(f"{rate}: {x['loss']:.4f}" for rate, x in sweep.items()),
        "held-out loss": f"{statistics.mean(x['loss'] for x in results):.4f}",
        "accuracy": f"{statistics.mean(x['accuracy'] for x in results):.1%}",
        "state, MB": f"{results[0]['state_bytes'] / 1e6:.3f}",
    }


def benchmark_rowwise(_: Sequence[str]) -> Iterator[Row]:
    """Lazy updates of word vectors: the mean of three seeds, at the best rate of the first seed"""
    for name, rowwise in itertools.product(_ACCURACY_CASES, [False, True]):
        yield _measure_accuracy(name, rowwise=rowwise)
