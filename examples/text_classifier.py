"""Trains a text classifier with the stock AdamW and with the fused one, and compares the times.

The model averages the embeddings of hashed words and word pairs, as fastText does. It predicts
which module of Python's standard library a few lines of code come from. The two runs differ
slightly, because stock Keras does not sum the gradients of a word that a batch repeats.
"""

import itertools
import re
import sysconfig
import time
import zlib
from pathlib import Path

import keras
import numpy as np
from absl import app, flags

import keras_opt

type Examples = tuple[np.ndarray, np.ndarray]

MODULE_COUNT, WORD_COUNT, BUCKET_COUNT, WIDTH = 20, 16, 2**18, 32
BATCH_SIZE, EPOCH_COUNT, LEARNING_RATE = 128, 2, 0.02


def load_examples() -> tuple[Examples, Examples]:
    """Returns the training and the held-out passages of the largest modules, with their labels."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda x: x.stat().st_size)
    features, labels = [], []
    for label, path in enumerate(paths[-MODULE_COUNT:]):
        words = re.findall(rb"\w+", path.read_bytes())
        for start in range(0, len(words) - WORD_COUNT, WORD_COUNT):
            passage = words[start : start + WORD_COUNT]
            terms = [*passage, *map(b" ".join, itertools.pairwise(passage))]
            features.append([zlib.crc32(term) % BUCKET_COUNT for term in terms])
            labels.append(label)
    x, y = np.array(features, "int32"), np.array(labels, "int32")
    order = np.random.default_rng(0).permutation(len(y))
    train, held_out = np.split(order, [len(y) * 9 // 10 // BATCH_SIZE * BATCH_SIZE])
    return (x[train], y[train]), (x[held_out], y[held_out])


def create_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((2 * WORD_COUNT - 1,), dtype="int32"),
            keras.layers.Embedding(BUCKET_COUNT, WIDTH),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(MODULE_COUNT, "softmax"),
        ]
    )


def train_and_evaluate(optimizer: keras.Optimizer, epoch_count: int) -> tuple[float, float]:
    """Returns the seconds that `fit` took, and the held-out accuracy."""
    train, held_out = load_examples()
    keras.utils.set_random_seed(0)
    model = create_model()
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    start_time = time.perf_counter()
    model.fit(*train, BATCH_SIZE, epoch_count, shuffle=False, verbose=2)
    return time.perf_counter() - start_time, model.evaluate(*held_out, verbose=0)[1]


def main(_: list[str]) -> None:
    optimizer_classes = {
        "keras.optimizers.AdamW": keras.optimizers.AdamW,
        "keras_opt.AdamW": keras_opt.AdamW,
    }
    times = []
    for name, optimizer_class in optimizer_classes.items():
        print(f"\n{name}")
        seconds, accuracy = train_and_evaluate(optimizer_class(LEARNING_RATE), flags.FLAGS.epochs)
        print(f"{seconds:.1f} s, held-out accuracy {accuracy:.1%}")
        times.append(seconds)
    print(f"\nkeras_opt.AdamW trained {times[0] / times[1]:.1f} times as fast.")


if __name__ == "__main__":
    flags.DEFINE_integer("epochs", EPOCH_COUNT, "Passes over the training set.", lower_bound=1)
    app.run(main)
