"""Trains a TensorFlow Recommenders retrieval model that suggests modules for a file to import.

The data is the import statements of the Python files that the `tensorflow` package ships. Each file
is a query and each module that it imports is a candidate. One import of each file is held out.
"""

import collections
import os
import re
from pathlib import Path
from typing import NamedTuple

# TensorFlow Recommenders needs `tf.keras` to be `tf_keras`, which TensorFlow decides on import.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras
from absl import app, flags

import keras_opt

WIDTH, BATCH_SIZE, TOP_K = 32, 256, 10
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import ([\w.]+)", re.MULTILINE)


class Interactions(NamedTuple):
    """Rows of (file index, module index), and the number of each."""

    train: np.ndarray
    test: np.ndarray
    file_count: int
    module_count: int


def load_interactions(min_count: int = 5) -> Interactions:
    """Returns the imports among the files and modules that have at least `min_count` of them."""
    paths = sorted(Path(tf.__file__).with_name("python").rglob("*.py"))
    imports = [
        {".".join(filter(None, match)) for match in _IMPORT.findall(path.read_text("utf-8"))}
        for path in paths
        if not path.name.startswith("gen_")
    ]
    counts = collections.Counter(name for names in imports for name in names)
    modules = sorted(name for name, count in counts.items() if count >= min_count)
    indices = {name: index for index, name in enumerate(modules)}
    rows = [sorted(indices[name] for name in names & indices.keys()) for names in imports]
    rng = np.random.default_rng(0)
    rows = [rng.permutation(row).tolist() for row in rows if len(row) >= min_count]
    train = [(file, module) for file, row in enumerate(rows) for module in row[1:]]
    test = [(file, row[0]) for file, row in enumerate(rows)]
    return Interactions(rng.permutation(train), np.array(test), len(rows), len(modules))


class TwoTowerModel(tfrs.Model):
    """Scores a pair by the dot product of two embeddings, against the other modules of a batch."""

    def __init__(self, data: Interactions) -> None:
        super().__init__()
        initializers = [tf_keras.initializers.RandomNormal(0, 0.05, seed) for seed in (1, 2)]
        self.files = tf_keras.layers.Embedding(data.file_count, WIDTH, initializers[0])
        self.modules = tf_keras.layers.Embedding(data.module_count, WIDTH, initializers[1])
        self.task = tfrs.tasks.Retrieval()
        counts = np.bincount(data.train[:, 1], minlength=data.module_count)
        self.frequencies = tf.constant(counts / counts.sum(), tf.float32)

    def compute_loss(self, pairs: tf.Tensor, training: bool = False) -> tf.Tensor:
        files, modules = pairs[:, 0], pairs[:, 1]
        frequencies = tf.gather(self.frequencies, modules)
        return self.task(
            self.files(files), self.modules(modules), candidate_sampling_probability=frequencies
        )


def compute_recall(scores: np.ndarray, data: Interactions) -> float:
    """Returns how often the held-out module is among the `TOP_K` that a file does not import."""
    scores = np.array(np.broadcast_to(scores, (data.file_count, data.module_count)))
    scores[*data.train.T] = -np.inf
    ranks = (scores > scores[*data.test.T][:, None]).sum(1)
    return float((ranks < TOP_K).mean())


def train_and_evaluate(data: Interactions, optimizer: object, epoch_count: int) -> float:
    model = TwoTowerModel(data)
    model.compile(optimizer)
    model.fit(data.train, batch_size=BATCH_SIZE, epochs=epoch_count, shuffle=False, verbose=0)
    files, modules = model.files.get_weights()[0], model.modules.get_weights()[0]
    return compute_recall(files @ modules.T, data)


def compare_optimizers(epoch_count: int) -> dict[str, float]:
    """Returns the recall of each optimizer, and of always suggesting the most imported modules."""
    data = load_interactions()
    optimizers = {
        "tf_keras Adam": tf_keras.optimizers.Adam(0.01),
        "keras_opt Adam": keras_opt.as_tf_keras_optimizer(keras_opt.Adam(0.01)),
        "keras_opt lazy Adam": keras_opt.as_tf_keras_optimizer(keras_opt.Adam(0.01, lazy=True)),
    }
    popularity = np.bincount(data.train[:, 1], minlength=data.module_count).astype(float)
    return {"most imported": compute_recall(popularity, data)} | {
        name: train_and_evaluate(data, x, epoch_count) for name, x in optimizers.items()
    }


def main(_: list[str]) -> None:
    for name, recall in compare_optimizers(flags.FLAGS.epochs).items():
        print(f"{name:20} recall at {TOP_K}: {recall:.1%}")


if __name__ == "__main__":
    flags.DEFINE_integer("epochs", 5, "The number of passes over the data.")
    app.run(main)
