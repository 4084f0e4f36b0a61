"""Trains with AdamW, stock Muon and `keras_opt.Muon`, each at its best of several learning rates.

`--task text` is a transformer that predicts the bytes of Python's standard library. `--task images`
is a convolutional network that denoises the two photographs that scikit-learn ships.
"""

import dataclasses
import functools
import statistics
import sysconfig
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from absl import app, flags

import keras_opt
from examples.transformer import PositionEmbedding

type Examples = tuple[np.ndarray, np.ndarray]

SEQUENCE_LENGTH, WIDTH, PATCH_SIZE, NOISE_LEVEL = 32, 96, 16, 0.1
EVALUATION_COUNT = 10
BASELINE = "keras_opt.AdamW"
OPTIMIZERS: Mapping[str, Callable[..., keras.Optimizer]] = {
    BASELINE: keras_opt.AdamW,
    "keras.optimizers.Muon": keras.optimizers.Muon,
    "keras_opt.Muon": keras_opt.Muon,
}


@functools.cache
def load_text_segments() -> np.ndarray:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
    return np.minimum(text[: len(text) // 4096 * 4096], 127).astype("int32").reshape(-1, 4096)


def sample_text(count: int, held_out: bool) -> Examples:
    """Returns windows of text, and the byte that follows each position."""
    segments, rng = load_text_segments(), np.random.default_rng(0)
    segments = segments[(np.arange(len(segments)) % 10 == 0) == held_out]
    starts = rng.integers(segments.shape[1] - SEQUENCE_LENGTH, size=(count, 1))
    rows = rng.integers(len(segments), size=(count, 1))
    windows = segments[rows, starts + np.arange(SEQUENCE_LENGTH + 1)]
    return windows[:, :-1], windows[:, 1:]


def create_transformer() -> keras.Model:
    layers = keras.layers
    inputs = keras.Input((SEQUENCE_LENGTH,), dtype="int32")
    x = PositionEmbedding()(layers.Embedding(128, WIDTH)(inputs))
    for _ in range(2):
        h = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, WIDTH // 4)(h, h, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(128)(layers.LayerNormalization()(x)))


def sample_patches(count: int, held_out: bool) -> Examples:
    """Returns noisy patches, and their noise in units of its standard deviation."""
    from sklearn.datasets import load_sample_images

    images, rng = (
        np.array(load_sample_images().images, np.float32) / 255 - 0.5,
        np.random.default_rng(0),
    )
    # Each photograph is cut into 20 vertical bands, of which every fifth is held out.
    bands = np.concatenate(np.split(images, 20, axis=2), axis=0)
    bands = bands[(np.arange(len(bands)) // len(images) % 5 == 2) == held_out]
    windows = np.lib.stride_tricks.sliding_window_view(bands, (PATCH_SIZE, PATCH_SIZE), (1, 2))
    patches = np.moveaxis(windows[*(rng.integers(n, size=count) for n in windows.shape[:3])], 1, -1)
    noise = rng.standard_normal(patches.shape, np.float32)
    return patches + NOISE_LEVEL * noise, noise


def create_denoiser() -> keras.Model:
    hidden_layers = [keras.layers.Conv2D(32, 3, padding="same", activation="relu") for _ in "12345"]
    output_layer = keras.layers.Conv2D(3, 3, padding="same")
    return keras.Sequential(
        [keras.Input((PATCH_SIZE, PATCH_SIZE, 3)), *hidden_layers, output_layer]
    )


@dataclasses.dataclass(frozen=True)
class Task:
    """A model with its data. AdamW trains for `step_count` steps, and Muon for a fraction."""

    create_model: Callable[[], keras.Model]
    sample: Callable[[int, bool], Examples]
    loss: keras.Loss
    batch_size: int
    step_count: int
    rates: Mapping[str, tuple[float, ...]]
    muon_fraction: float

    def get_step_count(self, optimizer_name: str) -> int:
        fraction = 1 if optimizer_name == BASELINE else self.muon_fraction
        return max(round(self.step_count * fraction / EVALUATION_COUNT), 1) * EVALUATION_COUNT

    def get_arguments(self, optimizer_name: str, rate: float) -> dict[str, object]:
        steps = self.get_step_count(optimizer_name)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, steps - steps // 10, warmup_target=rate, warmup_steps=steps // 10
        )
        return {"learning_rate": schedule, "global_clipnorm": 1.0}

    def create_optimizer(self, optimizer_name: str, rate: float) -> keras.Optimizer:
        return OPTIMIZERS[optimizer_name](**self.get_arguments(optimizer_name, rate))

    def compile_model(self, optimizer_name: str, rate: float) -> keras.Model:
        keras.utils.set_random_seed(0)
        model = self.create_model()
        model.compile(self.create_optimizer(optimizer_name, rate), self.loss)
        return model


_LOW_RATES, _HIGH_RATES = (3e-3, 6e-3, 1.2e-2), (6e-3, 1.2e-2, 2.4e-2)
TASKS = {
    "text": Task(
        create_transformer,
        sample_text,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        batch_size=48,
        step_count=800,
        rates=dict(zip(OPTIMIZERS, (_LOW_RATES, _LOW_RATES, _HIGH_RATES), strict=True)),
        muon_fraction=0.6,
    ),
    "images": Task(
        create_denoiser,
        sample_patches,
        keras.losses.MeanSquaredError(),
        batch_size=16,
        step_count=400,
        rates=dict.fromkeys(OPTIMIZERS, _HIGH_RATES),
        muon_fraction=0.5,
    ),
}


class Timing(NamedTuple):
    """The seconds of the first step, which traces the model, and of each later one."""

    first_step: float
    step: float


class Curve(NamedTuple):
    """The held-out losses of one run, with the steps and seconds of training before each."""

    rate: float
    losses: list[float]
    steps: np.ndarray
    seconds: np.ndarray


def train_model(task: Task, optimizer_name: str, rate: float) -> list[float]:
    """Returns `EVALUATION_COUNT` evenly spaced held-out losses."""
    model, held_out = task.compile_model(optimizer_name, rate), task.sample(256, True)
    x, y = task.sample(task.get_step_count(optimizer_name) * task.batch_size, False)
    losses = []
    for part in zip(np.split(x, EVALUATION_COUNT), np.split(y, EVALUATION_COUNT), strict=True):
        model.fit(*part, task.batch_size, shuffle=False, verbose=0)
        losses.append(model.evaluate(*held_out, batch_size=64, verbose=0))
    return losses


def measure_timings(task: Task, round_count: int = 40) -> dict[str, Timing]:
    """Alternates the optimizers' steps, so that background load affects all of them equally."""
    batch = task.sample(task.batch_size, False)
    # The first step in a process also starts the graph optimizer.
    task.compile_model(BASELINE, 1e-3).train_on_batch(*batch)
    models = {name: task.compile_model(name, 1e-3) for name in OPTIMIZERS}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(round_count):
        for name, model in models.items():
            start_time = time.perf_counter()
            model.train_on_batch(*batch)
            seconds[name].append(time.perf_counter() - start_time)
    return {name: Timing(x[0], statistics.median(x[1:])) for name, x in seconds.items()}


def select_best_curve(runs: Mapping[float, list[float]], step_count: int, timing: Timing) -> Curve:
    """Returns the run with the lowest final loss, given the losses for each learning rate."""
    rate = min(runs, key=lambda rate: np.nan_to_num(runs[rate][-1], nan=np.inf))
    steps = np.arange(1, EVALUATION_COUNT + 1) * step_count // EVALUATION_COUNT
    return Curve(rate, runs[rate], steps, timing.first_step + (steps - 1) * timing.step)


def plot_curves(curves: Mapping[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for name, curve in curves.items():
        label = f"{name}, rate {curve.rate:g}: {curve.losses[-1]:.4g}"
        by_steps.plot(curve.steps, curve.losses, ".-", label=label)
        by_seconds.plot(curve.seconds, curve.losses, ".-")
    for panel, unit in (by_steps, "steps"), (by_seconds, "seconds, including the first step"):
        panel.axhline(curves[BASELINE].losses[-1], color="gray", linestyle=":")
        panel.set(xlabel=unit, xlim=0)
    by_steps.set_ylabel("held-out loss")
    by_steps.legend(frameon=False)
    figure.savefig(path, dpi=110)


def print_summary(curves: Mapping[str, Curve]) -> None:
    baseline = curves[BASELINE]
    for name, curve in curves.items():
        index = next((i for i, x in enumerate(curve.losses) if x <= baseline.losses[-1]), None)
        outcome = (
            "does not reach AdamW's final loss"
            if index is None
            else f"reaches AdamW's final loss at step {curve.steps[index]} after "
            f"{curve.seconds[index]:.1f} s ({baseline.seconds[-1] / curve.seconds[index]:.2f}x)"
        )
        print(f"{name:24}rate {curve.rate:<7g}loss {curve.losses[-1]:.4f}, {outcome}")


def main(_: list[str]) -> None:
    task, curves = TASKS[flags.FLAGS.task], {}
    task = dataclasses.replace(task, muon_fraction=flags.FLAGS.muon_fraction or task.muon_fraction)
    for name, timing in measure_timings(task).items():
        runs = {}
        for rate in task.rates[name]:
            runs[rate] = train_model(task, name, rate)
            print(f"{name:24}rate {rate:<7g}loss {runs[rate][-1]:.4f}", flush=True)
        curves[name] = select_best_curve(runs, task.get_step_count(name), timing)
    print("\nThe best run of each optimizer:")
    print_summary(curves)
    plot_curves(curves, Path(flags.FLAGS.plot or f"muon_{flags.FLAGS.task}.png"))


if __name__ == "__main__":
    flags.DEFINE_enum("task", "text", list(TASKS), "The model and its data.")
    flags.DEFINE_float("muon_fraction", None, "Muon's steps, relative to AdamW's.", lower_bound=0)
    flags.DEFINE_string("plot", None, "The output path of the plot. By default, muon_TASK.png.")
    app.run(main)
