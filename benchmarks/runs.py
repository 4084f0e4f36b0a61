"""Whole training runs on real data, from the first trace to the last step."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np

import keras_opt
from benchmarks._optimizer_steps import MODULES
from benchmarks._report import Row, format_speedup
from examples import muon, text_classifier

type Examples = tuple[np.ndarray, np.ndarray]

# The contenders alternate after each of this many parts of a run.
_PART_COUNT = 4


@dataclasses.dataclass(frozen=True)
class _Contender:
    optimizer: keras.Optimizer
    step_count: int
    jit_compile: bool | str = "auto"


@dataclasses.dataclass(frozen=True)
class _Task:
    """A model, its data and its `AdamW` arguments, with maybe a faster way to train it."""

    create_model: Callable[[], keras.Model]
    loss: keras.Loss | str
    train: Examples
    held_out: Examples
    batch_size: int
    step_count: int
    arguments: Mapping[str, object]
    alternatives: Mapping[str, _Contender] = dataclasses.field(default_factory=dict)


class _Run(keras.callbacks.Callback):
    """One contender's model, and the seconds that it has trained."""

    def __init__(self, task: _Task, contender: _Contender) -> None:
        super().__init__()
        keras.utils.set_random_seed(0)
        self.set_model(task.create_model())
        self.model.compile(contender.optimizer, task.loss, jit_compile=contender.jit_compile)
        indices = np.arange(contender.step_count * task.batch_size) % len(task.train[0])
        self._task, self._parts = task, np.split(indices, _PART_COUNT)
        self.seconds, self._is_first_part = 0.0, True

    def train_part(self, index: int) -> None:
        x, y = (array[self._parts[index]] for array in self._task.train)
        # A run in one piece would pay for the start of `fit` once.
        self._is_first_part = index == 0
        if self._is_first_part:
            self.seconds -= time.perf_counter()
        self.model.fit(x, y, self._task.batch_size, shuffle=False, verbose=0, callbacks=[self])

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        if not self._is_first_part:
            self.seconds -= time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.seconds += time.perf_counter()

    def format_loss(self) -> str:
        return f"{self.model.evaluate(*self._task.held_out, batch_size=64, verbose=0):.3f}"


def _create_text_classifier_task() -> _Task:
    train, held_out = text_classifier.load_examples()
    batch_size, rate = text_classifier.BATCH_SIZE, text_classifier.LEARNING_RATE
    lazy = {"`lazy=True`": _Contender(keras_opt.AdamW(rate, lazy=True), 200)}
    return _Task(
        text_classifier.create_model,
        "sparse_categorical_crossentropy",
        train,
        held_out,
        batch_size,
        200,
        {"learning_rate": rate},
        lazy,
    )


def _create_digits_task(depth: int, width: int, step_count: int) -> _Task:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    def create_model() -> keras.Model:
        inputs = keras.Input((64,))
        x = keras.layers.Dense(width)(inputs)
        for _ in range(depth):
            x += keras.layers.Dense(width, "tanh")(x) / depth
        return keras.Model(inputs, keras.layers.Dense(10, "softmax")(x))

    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(images / 16, labels, test_size=389, random_state=0)
    arguments = {"learning_rate": 3e-4, "global_clipnorm": 1.0}
    loss = "sparse_categorical_crossentropy"
    return _Task(create_model, loss, (x, y), (test_x, test_y), 32, step_count, arguments)


def _create_muon_task(name: str, adamw_rate: float, muon_rate: float) -> _Task:
    """Returns a task of the Muon example, at the best rates that the example finds."""
    task = muon.TASKS[name]
    optimizer = task.create_optimizer("keras_opt.Muon", muon_rate)
    return _Task(
        task.create_model,
        task.loss,
        task.sample(task.step_count * task.batch_size, False),
        task.sample(256, True),
        task.batch_size,
        task.step_count,
        task.get_arguments(muon.BASELINE, adamw_rate),
        {"`Muon`": _Contender(optimizer, task.get_step_count("keras_opt.Muon"))},
    )


_TASKS: dict[str, Callable[[], _Task]] = {
    "text classifier, one large embedding": _create_text_classifier_task,
    "deep MLP, 50 x 64": functools.partial(_create_digits_task, 50, 64, 1600),
    "wide MLP, 3 x 1024": functools.partial(_create_digits_task, 3, 1024, 400),
    "small transformer": functools.partial(_create_muon_task, "text", 6e-3, 1.2e-2),
    "small convolutional network": functools.partial(_create_muon_task, "images", 1.2e-2, 2.4e-2),
}


def _measure_task(task: _Task) -> Row:
    # The first contender warms up the caches of tracing for the others.
    contenders = {
        f"{library} {mode}": _Contender(
            MODULES[library].AdamW(**task.arguments), task.step_count, jit_compile
        )
        for mode, jit_compile in (("default", "auto"), ("xla", True))
        for library in ("ours", "stock")
    }
    runs = {name: _Run(task, x) for name, x in {**contenders, **task.alternatives}.items()}
    for index in range(_PART_COUNT):
        for run in runs.values():
            run.train_part(index)

    def format_times(baseline: str, name: str) -> str:
        stock, ours = runs[baseline].seconds, runs[name].seconds
        return f"{stock:.1f} s → {ours:.1f} s, {format_speedup(stock, ours)}"

    evaluated_names = "stock default", "ours default", *task.alternatives
    return {
        "default settings": format_times("stock default", "ours default"),
        "both with `jit_compile=True`": format_times("stock xla", "ours xla"),
        "default, and one more change": "".join(
            f"{name}: {format_times('stock default', name)}" for name in task.alternatives
        ),
        "steps": f"{task.step_count:,}",
        "held-out losses": ", ".join(runs[name].format_loss() for name in evaluated_names),
    }


def benchmark_runs(_: Sequence[str]) -> Iterator[Row]:
    """A whole `fit`, including its first trace, with stock's `AdamW` and with ours"""
    for name, create_task in _TASKS.items():
        yield {"model": name, **_measure_task(create_task())}
