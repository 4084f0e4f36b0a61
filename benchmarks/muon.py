"""Muon's step on the same matrices in each library."""

from collections.abc import Iterator, Sequence

import keras

import keras_opt
from benchmarks._optimizer_steps import HAS_TORCH, Step, create_keras_step, create_random_variables
from benchmarks._report import (
    Row,
    format_milliseconds,
    format_stock_speedups,
)
from benchmarks._timing import measure_medians
from benchmarks._workloads import Shapes


def _get_layer_shapes(width: int) -> Shapes:
    return [*4 * [(width, width)], (width, 4 * width), (4 * width, width)]


# Stock Keras and PyTorch orthogonalize only variables of rank 2, so all kernels are reshaped.
WORKLOADS: dict[str, Shapes] = {
    "4_layers_of_128": 4 * _get_layer_shapes(128),
    "resnet_3x3": [(9 * width, width) for width in (64, 64, 128, 128, 256, 256, 512)],
    "bert_layer": _get_layer_shapes(768),
    "bert_base": 12 * _get_layer_shapes(768),
}


def _create_torch_step(gradients: Sequence[keras.Variable]) -> Step:
    import torch

    weights = [torch.nn.Parameter(torch.rand(tuple(gradient.shape))) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = torch.tensor(gradient.numpy())
    return torch.optim.Muon(weights, adjust_lr_fn="match_rms_adamw").step


def _measure_workload(name: str, *, uses_torch: bool) -> Row:
    gradients = create_random_variables(WORKLOADS[name])
    steps = {
        f"{library} {mode}": create_keras_step(optimizer, gradients, mode)
        for mode in ("graph", "xla")
        for library, optimizer in (
            ("ours", keras_opt.Muon(matrix_selection="keras")),
            ("stock", keras.optimizers.Muon()),
        )
    }
    if uses_torch:
        steps["torch"] = _create_torch_step(gradients)
    seconds = measure_medians(steps, rounds=3)
    ours = seconds["ours graph"]
    return {
        "workload": name,
        "ours, ms": format_milliseconds(ours),
        **format_stock_speedups(seconds),
    }


def benchmark_muon(_: Sequence[str]) -> Iterator[Row]:
    """Muon's step on the same matrices in each library"""
    # PyTorch's products are in bfloat16, which takes minutes on a CPU without such instructions.
    yield _measure_workload("4_layers_of_128", uses_torch=HAS_TORCH)
    for name in "resnet_3x3", "bert_layer":
        yield _measure_workload(name, uses_torch=False)
