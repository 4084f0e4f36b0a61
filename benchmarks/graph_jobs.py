"""Whole `fit` steps of `tf_keras`, and train ops of a session, through the adapters."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

import keras_opt
from benchmarks._optimizer_steps import Step
from benchmarks._report import Row, format_milliseconds, format_speedup
from benchmarks._timing import measure_medians

if TYPE_CHECKING:
    import tf_keras

type Task = tuple[tf_keras.Model, np.ndarray]  # A model, and one batch for it.

_TABLE_COUNT, _ROW_COUNT, _WIDTH, _BATCH_SIZE = 8, 100_000, 32, 1024


def _create_table_task(batch_size: int) -> Task:
    from tf_keras import Input, Model, layers

    ids = Input((_TABLE_COUNT,), dtype="int32")
    rows = [layers.Embedding(_ROW_COUNT, _WIDTH)(ids[:, i]) for i in range(_TABLE_COUNT)]
    output = layers.Dense(1)(layers.Dense(64, "relu")(layers.Concatenate()(rows)))
    shape = batch_size, _TABLE_COUNT
    return Model(ids, output), np.random.default_rng(0).integers(_ROW_COUNT, size=shape, dtype="i")


def _create_dense_task(depth: int, width: int) -> Task:
    from tf_keras import Input, Sequential, layers

    stack = [layers.Dense(width, "tanh") for _ in range(depth)]
    return Sequential([Input((width,)), *stack]), np.ones((32, width), "float32")


def _create_application_task(name: str) -> Task:
    from tf_keras import applications

    model = getattr(applications, name)(weights=None, input_shape=(64, 64, 3))
    return model, np.random.default_rng(0).random((4, 64, 64, 3), "float32")


def _create_optimizer_without_update() -> tf_keras.optimizers.Optimizer:
    """Returns an optimizer that forces the computation of the gradients, and applies none."""
    from tf_keras import optimizers

    class NoUpdate(optimizers.SGD):
        def apply_gradients(self, pairs: Sequence[tuple[tf.Tensor, tf.Variable]]) -> None:
            # With only a control dependency on them, the graph optimizer drops the backward pass.
            for gradient, _ in pairs:
                tf.raw_ops.Assert(condition=True, data=[getattr(gradient, "values", gradient)])

    return NoUpdate()


def _create_fit_step(task: Task, optimizer: object) -> Step:
    model, x = task
    model.compile(optimizer, "mse")
    y = np.ones((len(x), *model.output_shape[1:]), "float32")
    iterator = iter(tf.data.Dataset.from_tensors((x, y)).repeat())
    run_step = functools.partial(model.make_train_function(), iterator)
    # The trace binds the optimizer, so the model can then be compiled with another.
    run_step()
    return run_step


def _compare_fit_steps(
    name: str, task: Task, configs: Mapping[str, Mapping[str, object]]
) -> Iterator[Row]:
    from tf_keras import optimizers

    contenders = {
        "current": optimizers.Adam(),
        "legacy": optimizers.legacy.Adam(),
        "none": _create_optimizer_without_update(),
    } | {
        label: keras_opt.as_tf_keras_optimizer(keras_opt.Adam(**arguments))  # type: ignore[arg-type]
        for label, arguments in configs.items()
    }
    timings = measure_medians({label: _create_fit_step(task, x) for label, x in contenders.items()})
    for label in configs:
        yield {
            "model": name + label,
            "`tf_keras`, ms": format_milliseconds(timings["current"]),
            "`tf_keras` legacy, ms": format_milliseconds(timings["legacy"]),
            "ours, ms": format_milliseconds(timings[label]),
            "no update, ms": format_milliseconds(timings["none"]),
            "speed-up": format_speedup(min(timings["current"], timings["legacy"]), timings[label]),
        }


def benchmark_tf_keras(_: Sequence[str]) -> Iterator[Row]:
    """A whole `tf_keras` `fit` step with Adam, against the faster of its two families"""
    for batch_size in 256, _BATCH_SIZE:
        name = f"{_TABLE_COUNT} tables of {_ROW_COUNT:,} x {_WIDTH}, batch {batch_size}"
        configs = {"": {}, ", lazy": {"lazy": True}}
        yield from _compare_fit_steps(name, _create_table_task(batch_size), configs)
    for depth, width in (100, 32), (20, 128), (8, 2048):
        task = _create_dense_task(depth, width)
        yield from _compare_fit_steps(f"{depth} layers of {width}", task, {"": {}})


def benchmark_tf_keras_images(_: Sequence[str]) -> Iterator[Row]:
    """The same for convolutional networks, on batches of 4 images of 64 x 64"""
    for name in "MobileNetV2", "ResNet50":
        yield from _compare_fit_steps(name, _create_application_task(name), {"": {}})


def _create_table_loss() -> tf.Tensor:
    ids = np.random.default_rng(0).integers(_ROW_COUNT, size=(_TABLE_COUNT, _BATCH_SIZE))
    rows = [tf.gather(tf.Variable(tf.random.normal([_ROW_COUNT, _WIDTH])), x) for x in ids]
    return tf.reduce_mean(tf.add_n(rows) ** 2)


def _create_dense_loss(depth: int, width: int) -> tf.Tensor:
    x = tf.random.normal([32, width])
    for _ in range(depth):
        kernel = tf.Variable(tf.random.normal([width, width], stddev=width**-0.5))
        x = tf.tanh(x @ kernel + tf.Variable(tf.zeros([width])))
    return tf.reduce_mean((x - 1) ** 2)


def _create_session_step(
    create_loss: Callable[[], tf.Tensor],
    create_optimizer: Callable[[], tf.compat.v1.train.Optimizer],
) -> Step:
    with tf.Graph().as_default():
        global_step = tf.compat.v1.train.get_or_create_global_step()
        train_op = create_optimizer().minimize(create_loss(), global_step)
        session = tf.compat.v1.Session()
        session.run(tf.compat.v1.global_variables_initializer())
    return functools.partial(session.run, train_op)


def benchmark_sessions(_: Sequence[str]) -> Iterator[Row]:
    """A train op with Adam in a session, against `tf.compat.v1.train.AdamOptimizer`"""
    tables = f"{_TABLE_COUNT} tables of {_ROW_COUNT:,} x {_WIDTH}"
    for name, create_loss, lazy in (
        (tables, _create_table_loss, False),
        (f"{tables}, lazy", _create_table_loss, True),
        ("100 layers of 32", functools.partial(_create_dense_loss, 100, 32), False),
        ("8 layers of 2048", functools.partial(_create_dense_loss, 8, 2048), False),
    ):
        factories = {
            "stock": tf.compat.v1.train.AdamOptimizer,
            "ours": lambda lazy=lazy: keras_opt.as_v1_optimizer(keras_opt.Adam(lazy=lazy)),
        }
        stock, ours = measure_medians(
            {label: _create_session_step(create_loss, x) for label, x in factories.items()}
        ).values()
        yield {
            "model": name,
            "stock, ms": format_milliseconds(stock),
            "ours, ms": format_milliseconds(ours),
            "speed-up": format_speedup(stock, ours),
        }
