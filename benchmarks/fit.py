"""Whole `fit` steps: forward, backward and update."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from benchmarks._optimizer_steps import (
    ADAM,
    HAS_TORCH,
    RECIPE,
    Step,
    compile_for_mode,
    create_fit_step,
    create_random_variables,
)
from benchmarks._report import Row, format_milliseconds, format_speedup
from benchmarks._timing import measure_medians

type Task = tuple[keras.Model, np.ndarray]  # A model, and one batch for it.

_ROW_COUNT, _WIDTH, _INDEX_COUNT = 500_000, 32, 4096


def create_dense_task(depth: int, width: int) -> Task:
    layers = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *layers]), np.ones((32, width), "float32")


def _create_lstm_task() -> Task:
    layers = [keras.layers.Embedding(8000, 256), keras.layers.LSTM(256), keras.layers.Dense(8000)]
    return keras.Sequential([keras.Input((16,), dtype="int32"), *layers]), _sample_indices(
        8000, 16, 16
    )


def _create_application_task(name: str) -> Task:
    model = getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3))
    return model, np.random.default_rng(0).random((4, 64, 64, 3), "float32")


def _sample_indices(rows: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(rows, size=shape, dtype="int32")


def _create_embedding_task(rows: int) -> Task:
    layers = keras.layers
    stack = [layers.Embedding(rows, _WIDTH), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((16,), dtype="int32"), *stack])
    return model, _sample_indices(rows, _INDEX_COUNT // 16, 16)


TASKS: dict[str, Callable[[], Task]] = {
    "8 layers of 2048": functools.partial(create_dense_task, 8, 2048),
    "LSTM": _create_lstm_task,
    "MobileNetV2": functools.partial(_create_application_task, "MobileNetV2"),
    "ResNet50": functools.partial(_create_application_task, "ResNet50"),
}


class _NoUpdate(keras.optimizers.SGD):
    """Forces the computation of the gradients, and applies no update."""

    def apply(self, grads: Sequence[tf.Tensor], trainable_variables: object = None) -> None:
        # With only a control dependency on them, the graph optimizer drops the backward pass.
        tf.raw_ops.Assert(condition=True, data=grads)


def create_task_step(task: Task, optimizer: keras.Optimizer, mode: str) -> Step:
    model, x = task
    model.compile(optimizer, "mse", jit_compile=mode == "xla")
    y = np.ones((len(x), *model.output_shape[1:]), "float32")
    return create_fit_step(model, (x, y))


def benchmark_fit(_: Sequence[str]) -> Iterator[Row]:
    """A whole `fit` step, against stock in the same mode"""
    return _compare_fit_steps(TASKS)


def benchmark_depths(_: Sequence[str]) -> Iterator[Row]:
    """A whole `fit` step of dense networks, against stock in the same mode"""
    return _compare_fit_steps(
        {
            f"{depth} layers of {width}": functools.partial(create_dense_task, depth, width)
            for depth, width in ((100, 32), (37, 48), (150, 16), (20, 128))
        }
    )


def _compare_fit_steps(tasks: Mapping[str, Callable[[], Task]]) -> Iterator[Row]:
    for name, task in tasks.items():
        for mode in "graph", "xla":
            optimizers = {
                f"{label} {library}": config.create_optimizer(library)
                for label, config in (("Adam", ADAM), ("recipe", RECIPE))
                for library in ("stock", "ours")
            }
            # XLA removes a backward pass that no update uses, so plain SGD is its cheapest step.
            optimizers["floor"] = keras.optimizers.SGD() if mode == "xla" else _NoUpdate()
            timings = measure_medians(
                {key: create_task_step(task(), x, mode) for key, x in optimizers.items()}
            )
            row = {"model": name, "mode": mode, "floor, ms": format_milliseconds(timings["floor"])}
            for label in "Adam", "recipe":
                stock, ours = timings[f"{label} stock"], timings[f"{label} ours"]
                row[label] = f"{format_milliseconds(ours)} ms, {format_speedup(stock, ours)}"
            yield row


def _create_torch_sparse_adam_step(indices: np.ndarray, values: np.ndarray) -> Step:
    import torch

    table = torch.nn.Parameter(torch.rand(_ROW_COUNT, _WIDTH))
    optimizer = torch.optim.SparseAdam([table])
    slices = torch.tensor(indices[None]), torch.tensor(values)
    table.grad = torch.sparse_coo_tensor(*slices, table.shape, check_invariants=False)
    return optimizer.step


def benchmark_embeddings(_: Sequence[str]) -> Iterator[Row]:
    """Adam on a table of 500,000 x 32, with 4,096 indices a step"""
    timings = measure_medians(
        {
            "stock graph": create_task_step(
                _create_embedding_task(_ROW_COUNT), ADAM.create_optimizer("stock"), "graph"
            ),
            "stock xla": create_task_step(
                _create_embedding_task(_ROW_COUNT), ADAM.create_optimizer("stock"), "xla"
            ),
            "default": create_task_step(
                _create_embedding_task(_ROW_COUNT), ADAM.create_optimizer("ours"), "graph"
            ),
            "default, in XLA": create_task_step(
                _create_embedding_task(_ROW_COUNT), ADAM.create_optimizer("ours"), "xla"
            ),
            "lazy": create_task_step(
                _create_embedding_task(_ROW_COUNT),
                ADAM.create_optimizer("ours", lazy=True),
                "graph",
            ),
            "lazy, in XLA": create_task_step(
                _create_embedding_task(_ROW_COUNT), ADAM.create_optimizer("ours", lazy=True), "xla"
            ),
            "lazy, ten times the rows": create_task_step(
                _create_embedding_task(10 * _ROW_COUNT),
                ADAM.create_optimizer("ours", lazy=True),
                "graph",
            ),
        }
    )
    stock = min(timings.pop("stock graph"), timings.pop("stock xla"))
    for name, seconds in timings.items():
        yield {
            "step": f"`fit`, {name}",
            "ms": format_milliseconds(seconds),
            "speed-up": f"{format_speedup(stock, seconds)} the faster stock",
        }
    if HAS_TORCH:
        table, values = create_random_variables([(_ROW_COUNT, _WIDTH), (_INDEX_COUNT, _WIDTH)])
        indices, optimizer = (
            tf.Variable(_sample_indices(_ROW_COUNT, _INDEX_COUNT)),
            ADAM.create_optimizer("ours", lazy=True),
        )
        ours = compile_for_mode(
            "graph", lambda: optimizer.apply([tf.IndexedSlices(values, indices)], [table])
        )
        timings = measure_medians(
            {"ours": ours, "torch": _create_torch_sparse_adam_step(indices.numpy(), values.numpy())}
        )
        yield {
            "step": "lazy optimizer alone",
            "ms": format_milliseconds(timings["ours"]),
            "speed-up": f"{format_speedup(timings['torch'], timings['ours'])} `SparseAdam`",
        }
