"""The optimizer step alone."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

import tf_ops
from benchmarks import _workloads
from benchmarks._optimizer_steps import (
    ADAM,
    HAS_TORCH,
    RECIPE,
    OptimizerConfig,
    Step,
    compile_for_mode,
    create_keras_step,
    create_random_variables,
    create_torch_step,
)
from benchmarks._report import Row, format_milliseconds, format_speedup, format_stock_speedups
from benchmarks._timing import measure_medians, time_call

type Variables = Sequence[tf.Variable]
type AdamState = tuple[tf.Tensor, tf.Tensor, tf.Tensor]

_FAMILY = [
    OptimizerConfig("SGD"),
    OptimizerConfig("SGD", {"momentum": 0.9}),
    *map(
        OptimizerConfig,
        ["RMSprop", "Adagrad", "Adadelta", "Adamax", "Nadam", "Lion", "Lamb", "Ftrl"],
    ),
    OptimizerConfig("Adafactor"),
    OptimizerConfig("ScheduleFreeAdamW"),
]


def measure_bandwidth() -> float:
    """Returns the bytes per second of NumPy's `a += b` on all cores, on uncached arrays."""
    cores = os.process_cpu_count() or 1
    a, b = np.ones((2, cores, (1 << 27) // cores), np.float32)
    with ThreadPoolExecutor(cores) as pool:
        seconds = measure_medians({"add": lambda: list(pool.map(np.add, a, b, a))})["add"]
    return 3 * a.nbytes / seconds


def _create_overhead_step(gradients: Sequence[keras.Variable], mode: str) -> Step:
    """Returns a step that has TensorFlow's cost for each gradient and weight, and no arithmetic."""
    pairs = [(tf.Variable(gradient.value), gradient.value) for gradient in gradients]

    def pass_operands() -> None:
        operands = [x for weight, gradient in pairs for x in (weight.handle, gradient.value())]
        tf.raw_ops.Assert(condition=True, data=operands)

    def copy_gradients() -> None:
        # XLA removes a variable that is not written.
        for weight, gradient in pairs:
            weight.assign(gradient, read_value=False)

    return compile_for_mode(mode, copy_gradients if mode == "xla" else pass_operands)


def _compare_with_all_baselines(
    config: OptimizerConfig, bytes_per_parameter: int, workloads: Sequence[str]
) -> Iterator[Row]:
    for workload in workloads:
        shapes = _workloads.get_shapes(workload)
        gradients = create_random_variables(shapes)
        steps = {
            f"{library} {mode}": create_keras_step(
                config.create_optimizer(library), gradients, mode
            )
            for library in ("ours", "stock")
            for mode in ("graph", "xla")
        }
        first_call_seconds = {name: time_call(step) for name, step in steps.items()}
        if HAS_TORCH:
            steps["torch"] = create_torch_step(config, gradients)
        timings = measure_medians(steps | {"overhead": _create_overhead_step(gradients, "graph")})
        ours = timings["ours graph"]
        yield {
            "workload": workload,
            "ours, ms": format_milliseconds(ours),
            "of that, overhead": format_milliseconds(timings["overhead"]),
            "GB/s": f"{bytes_per_parameter * sum(map(math.prod, shapes)) / ours / 1e9:.0f}",
            **format_stock_speedups(timings),
            **{
                f"first call, {mode}": f"{first_call_seconds[f'ours {mode}']:.2f} s, "
                + format_speedup(
                    first_call_seconds[f"stock {mode}"], first_call_seconds[f"ours {mode}"]
                )
                for mode in ("graph", "xla")
            },
        }


def benchmark_adam(workloads: Sequence[str]) -> Iterator[Row]:
    """Float32 Adam"""
    return _compare_with_all_baselines(ADAM, 28, workloads)


def benchmark_recipe(workloads: Sequence[str]) -> Iterator[Row]:
    """The recipe: loss scale, finite check, global clipping and AdamW"""
    return _compare_with_all_baselines(RECIPE, 32, workloads)


def _compare_with_stock(
    config: OptimizerConfig, gradients: Sequence[tf.Variable], mode: str
) -> str:
    steps = {
        x: create_keras_step(config.create_optimizer(x), gradients, mode) for x in ("stock", "ours")
    }
    return format_speedup(*measure_medians(steps, rounds=5).values())


def benchmark_family(_: Sequence[str]) -> Iterator[Row]:
    """The other optimizers on `resnet50`, against their stock classes in the same mode"""
    gradients = create_random_variables(_workloads.get_shapes("resnet50"))
    for config in _FAMILY:
        cells = {mode: _compare_with_stock(config, gradients, mode) for mode in ("graph", "xla")}
        yield {"optimizer": " with ".join([config.name, *config.arguments]), **cells}


def benchmark_others(_: Sequence[str]) -> Iterator[Row]:
    """The recipe on shapes that nothing was tuned to, against stock in the same mode"""
    for workload in _workloads.OTHER_NAMES:
        gradients = create_random_variables(_workloads.get_shapes(workload))
        # Stock Keras takes far too long to compile this many variables.
        skipped = "xla" if len(gradients) > 300 else None
        cells = {
            mode: "" if mode == skipped else _compare_with_stock(RECIPE, gradients, mode)
            for mode in ("graph", "xla", "eager")
        }
        yield {"workload": workload, **cells}


def _create_sparse_step(optimizer: keras.Optimizer, sizes: tuple[int, int, int], mode: str) -> Step:
    rows, width, count = sizes
    table, values = create_random_variables([(rows, width), (count, width)])
    values_variable = values.value
    indices = tf.Variable(np.random.default_rng(0).integers(rows, size=count, dtype="int32"))
    optimizer.build([table])

    def step() -> None:
        gradient = tf.IndexedSlices(
            values_variable.value(), indices.value(), tf.constant([rows, width])
        )
        optimizer.apply([gradient], [table])

    return compile_for_mode(mode, step)


def benchmark_sparse(_: Sequence[str]) -> Iterator[Row]:
    """A sparse gradient, not lazy, against stock in the same mode"""
    tables = (2_000_000, 1, 50_000), (200_000, 8, 50_000), (30_000, 768, 4096)
    for config, table in itertools.product(
        [OptimizerConfig("SGD"), OptimizerConfig("Adagrad"), ADAM], tables
    ):
        row = {"optimizer": config.name, "table": "{:,} x {}, {:,} indices".format(*table)}
        for mode in "graph", "xla", "eager":
            steps = {
                x: _create_sparse_step(config.create_optimizer(x), table, mode)
                for x in ("stock", "ours")
            }
            row[mode] = format_speedup(*measure_medians(steps, rounds=5).values())
        yield row


def benchmark_scaling(_: Sequence[str]) -> Iterator[Row]:
    """The recipe on more and more small tensors, in µs a tensor"""
    counts, steps = (200, 600, 2000), {}
    for count in counts:
        gradients = create_random_variables([(8, 8)] * count)
        for mode in "graph", "xla":
            optimizer = RECIPE.create_optimizer("ours")
            steps[f"{count} {mode}"] = create_keras_step(optimizer, gradients, mode)
        steps[f"{count} copy"] = _create_overhead_step(gradients, "xla")
    first_call_seconds = {name: time_call(step) for name, step in steps.items()}
    timings = measure_medians(steps)
    for count in counts:
        row: dict[str, object] = {"tensors": count}
        for mode in "graph", "xla":
            row[f"{mode}: first call"] = (
                f"{first_call_seconds[f'{count} {mode}'] / count * 1e6:.0f}"
            )
            row[f"{mode}: step"] = f"{timings[f'{count} {mode}'] / count * 1e6:.1f}"
        yield row | {"xla: a copy alone": f"{timings[f'{count} copy'] / count * 1e6:.1f}"}


def benchmark_raw_ops(workloads: Sequence[str]) -> Iterator[Row]:
    """`tf_ops.apply_adam`, against `tf.raw_ops.ResourceApplyAdam` on each weight"""
    hyperparameters = {"beta1_power": 0.5, "beta2_power": 0.5, "lr": 1e-3}
    hyperparameters |= {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7}

    def apply_raw_ops(*columns: Sequence[tf.Variable | tf.Tensor]) -> None:
        for w, m, v, g in zip(*columns, strict=True):
            tf.raw_ops.ResourceApplyAdam(
                var=w.handle, m=m.handle, v=v.handle, grad=g, **hyperparameters
            )

    def apply_fused(
        w: Variables, m: Variables, v: Variables, g: Sequence[tf.Variable | tf.Tensor]
    ) -> None:
        tf_ops.apply_adam(w, m, v, grad=g, use_nesterov=False, **hyperparameters)

    for workload in ["one_layer", *workloads]:
        shapes = _workloads.get_shapes(workload)
        w, m, v, g = ([tf.Variable(tf.ones(shape)) for shape in shapes] for _ in range(4))
        row = {"workload": workload}
        for mode in "graph", "xla", "eager":
            # A graph would fold gradients that were constants.
            grads = [x.value() for x in g] if mode == "eager" else g
            functions = {
                x.__name__: compile_for_mode(mode, functools.partial(x, w, m, v, grads))
                for x in (apply_raw_ops, apply_fused)
            }
            row[mode] = format_speedup(*measure_medians(functions).values())
        yield row


def benchmark_unrolled(_: Sequence[str]) -> Iterator[Row]:
    """Three steps of `tf_ops.adam_update` and the gradient of their rate, against the formula"""

    def evaluate_formula(
        w: tf.Tensor, m: tf.Tensor, v: tf.Tensor, *arguments: float | tf.Tensor
    ) -> AdamState:
        power1, power2, rate, beta1, beta2, epsilon, g = arguments
        m, v = m + (g - m) * (1 - beta1), v + (g * g - v) * (1 - beta2)
        alpha = rate * (math.sqrt(1 - power2) / (1 - power1))
        return w - alpha * m / (tf.sqrt(v) + epsilon), m, v

    def step(
        update: Callable[..., AdamState], start: Variables, rate: tf.Variable, backward: bool
    ) -> tf.Tensor:
        w, m, v = (x.value() for x in start)
        with tf.GradientTape(watch_accessed_variables=backward) as tape:
            for t in 1, 2, 3:
                w, m, v = update(w, m, v, 0.9**t, 0.999**t, rate, 0.9, 0.999, 1e-7, 2 * w)
            loss = tf.reduce_sum(w)
        return tape.gradient(loss, rate) if backward else loss

    for shape, backward in itertools.product([(8, 16), (300, 300), (2048, 2048)], [False, True]):
        start, rate = [tf.Variable(tf.random.uniform(shape)) for _ in range(3)], tf.Variable(0.1)
        row = {"shape": "{} x {}".format(*shape), "passes": "both" if backward else "forward"}
        for mode in "graph", "xla", "eager":
            functions = {
                x.__name__: compile_for_mode(
                    mode, functools.partial(step, x, start, rate, backward)
                )
                for x in (evaluate_formula, tf_ops.adam_update)
            }
            row[mode] = format_speedup(*measure_medians(functions).values())
        yield row
