"""The process of one Keras contender. The coordinator passes its case as JSON."""

import json
import sys
import time
from collections.abc import Callable

import keras
import tensorflow as tf

import keras_opt
from benchmarks import _workloads, muon
from benchmarks._optimizer_steps import RECIPE, create_keras_step, create_random_variables
from benchmarks.gpu import models, protocol

_HAS_GPU = bool(tf.config.list_physical_devices("GPU"))


def _create_fit_timer(
    model: str, policy: str, library: str, is_small: bool, lazy: bool = False
) -> Callable[[int], float]:
    keras.config.set_dtype_policy(policy)
    task = models.TASKS[model](is_small)
    optimizer = task.optimizer_config.create_optimizer(library, **({"lazy": True} if lazy else {}))
    task.model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    dataset = tf.data.Dataset.from_tensors((task.inputs, task.labels)).repeat()

    def time_steps(step_count: int) -> float:
        # The second epoch is timed. It excludes the start of `fit`, and ends with a read of the
        # loss, which waits for the device.
        epoch_ends: list[float] = []
        timer = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: epoch_ends.append(time.perf_counter())
        )
        task.model.fit(
            dataset,
            epochs=2,
            steps_per_epoch=step_count,
            callbacks=[timer],
            shuffle=False,
            verbose=0,
        )
        return epoch_ends[1] - epoch_ends[0]

    return time_steps


def _create_step_timer(workload: str, library: str, mode: str) -> Callable[[int], float]:
    step = create_keras_step(
        RECIPE.create_optimizer(library),
        create_random_variables(_workloads.get_shapes(workload)),
        mode,
    )
    return protocol.create_timer(step, tf.test.experimental.sync_devices)


def _create_muon_timer(matrices: str, library: str, mode: str) -> Callable[[int], float]:
    is_ours = library == "ours"
    optimizer = keras_opt.Muon(matrix_selection="keras") if is_ours else keras.optimizers.Muon()
    step = create_keras_step(optimizer, create_random_variables(muon.WORKLOADS[matrices]), mode)
    return protocol.create_timer(step, tf.test.experimental.sync_devices)


_TIMER_FACTORIES: dict[str, Callable[..., Callable[[int], float]]] = {
    "model": _create_fit_timer,
    "workload": _create_step_timer,
    "matrices": _create_muon_timer,
}


def _get_peak_bytes() -> int:
    if not _HAS_GPU:
        return 0
    peak_bytes = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    tf.config.experimental.reset_memory_stats("GPU:0")
    return peak_bytes


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    (create_timer,) = (factory for key, factory in _TIMER_FACTORIES.items() if key in case)
    protocol.serve_timings(create_timer(**case), _get_peak_bytes)
