"""Learns word vectors from the docstrings of Python's standard library, with three kinds of update.

The model is skip-gram with negative sampling. It is evaluated on held-out docstrings, by its
accuracy in selecting a word's true context word from a few candidates.
"""

import ast
import collections
import functools
import re
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from absl import app, flags

import keras_opt

WIDTH, CANDIDATE_COUNT, BATCH_SIZE = 64, 6, 256


@functools.cache
def load_corpus() -> tuple[list[str], list[np.ndarray]]:
    """Returns the words that occur at least twice, and each docstring as their indices."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [*root.glob("*.py"), *root.glob("[a-su-z]*/*.py")]
    documented_types = ast.Module, ast.ClassDef, ast.FunctionDef
    texts = [
        re.findall("[a-z]+", text.lower())
        for path in sorted(files)
        if "site-packages" not in path.parts
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, documented_types) and (text := ast.get_docstring(node))
    ]
    counts = collections.Counter(word for text in texts for word in text)
    words = [word for word, count in counts.most_common() if count > 1]
    index = {word: i for i, word in enumerate(words)}
    return words, [np.array([index[w] for w in text if w in index], "int32") for text in texts]


def sample_examples(texts: list[np.ndarray], count: int, seed: int) -> list[np.ndarray]:
    """Returns words and their candidates: the true context word, then negative samples."""
    pairs = np.concatenate(
        [np.stack([t[:-offset], t[offset:]], 1) for t in texts for offset in (1, 2)]
    )
    rng = np.random.default_rng(seed)
    pairs = rng.permuted(pairs[rng.integers(len(pairs), size=count)], axis=1)
    negatives = rng.choice(np.concatenate(texts), (count, CANDIDATE_COUNT - 1))
    return [pairs[:, :1], np.concatenate([pairs[:, 1:], negatives], 1)]


def train_model(
    steps: int,
    seed: int = 0,
    *,
    optimizer_class: Callable[..., keras.Optimizer] = keras_opt.Adam,
    learning_rate: float = 1e-2,
    **optimizer_arguments: object,
) -> dict[str, float]:
    words, texts = load_corpus()
    keras.utils.set_random_seed(seed)
    inputs = [keras.Input((n,), dtype="int32") for n in (1, CANDIDATE_COUNT)]
    centre, candidates = (keras.layers.Embedding(len(words), WIDTH)(x) for x in inputs)
    model = keras.Model(inputs, keras.ops.sum(centre * candidates, -1))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    rate = keras.optimizers.schedules.CosineDecay(learning_rate, steps)
    optimizer = optimizer_class(rate, **optimizer_arguments)
    model.compile(optimizer, loss, metrics=["sparse_categorical_accuracy"])
    x = sample_examples([t for i, t in enumerate(texts) if i % 10], steps * BATCH_SIZE, seed)
    start_times: list[float] = []
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: start_times.append(time.perf_counter())
    )
    model.fit(
        x, np.zeros(steps * BATCH_SIZE), BATCH_SIZE, shuffle=False, verbose=0, callbacks=[timer]
    )
    held_out = sample_examples(texts[::10], 50_000, 0)
    held_out_loss, accuracy = model.evaluate(held_out, np.zeros(50_000), 10_000, verbose=0)
    return {
        "loss": held_out_loss,
        "accuracy": accuracy,
        "step": float(np.median(np.diff(start_times))),
        "state_bytes": sum(variable.numpy().nbytes for variable in optimizer.variables),
    }


def main(_: list[str]) -> None:
    print(f"{len(load_corpus()[0])} words; chance accuracy is {1 / CANDIDATE_COUNT:.1%}")
    for lazy, rowwise in (False, False), (True, False), (True, True):
        result = train_model(flags.FLAGS.steps, lazy=lazy, rowwise=rowwise)
        print(
            f"{lazy=!s:6} {rowwise=!s:6} held-out loss {result['loss']:.4f}, "
            f"accuracy {result['accuracy']:.1%}, {result['step'] * 1e3:.2f} ms a step, "
            f"{result['state_bytes'] / 1e6:.2f} MB of state"
        )


if __name__ == "__main__":
    flags.DEFINE_integer("steps", 3000, "Training steps.", lower_bound=2)
    app.run(main)
