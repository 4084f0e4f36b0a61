"""The hook that gives every fused optimizer our wrapper, and leaves stock optimizers alone."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.loss_scale import INNER_FACTORIES, compile_mixed_model, create_multi_optimizer
from tests.support.subprocesses import run_python
from tests.support.training import (
    create_optimizer,
    fit_model,
    read_values,
    record_kernels,
)

StockLossScaleOptimizer = keras.optimizers.LossScaleOptimizer


def select_stock_member(variable):
    return keras.optimizers.SGD()


def create_multi_optimizer_with_existing_member():
    member = create_optimizer("sgd")
    return keras.optimizers.MultiOptimizer(lambda _: member)


@pytest.mark.parametrize(
    "create_inner",
    [*INNER_FACTORIES.values(), create_multi_optimizer_with_existing_member],
    ids=[*INNER_FACTORIES, "existing_member"],
)
def test_compile_adds_our_wrapper_and_matches_explicit_wrapper(create_inner):
    def run_training(wrap):
        model = compile_mixed_model(wrap(create_inner()))
        model.optimizer.dynamic_growth_steps = 2
        with record_kernels() as kernel_names:
            fit_model(model, 2)
        assert "Apply" in kernel_names
        assert type(model.optimizer) is keras_opt.LossScaleOptimizer
        assert int(model.optimizer.iterations) > 2
        return read_values([*model.weights, *model.optimizer.variables])

    assert_bitwise_equal(run_training(lambda x: x), run_training(keras_opt.LossScaleOptimizer))


def test_settings_and_exclusions_on_compiled_optimizer_take_effect():
    model = compile_mixed_model(create_optimizer("adamw", learning_rate=0.5))
    model.compile(model.optimizer, lambda y, p: 0 * p)
    model.optimizer.weight_decay = 1.0
    model.optimizer.exclude_from_weight_decay([model.layers[0].kernel])
    before = read_values([layer.kernel for layer in model.layers])
    fit_model(model)
    expected = [before[0], before[1] / 16, before[2] / 16]
    assert_close(read_values([layer.kernel for layer in model.layers]), expected)


def test_stock_constructor_and_config_give_our_wrapper():
    inner = create_optimizer("sgd")
    positional = StockLossScaleOptimizer(inner, 8.0, 3, "scaler")
    assert positional.inner_optimizer is inner
    by_keyword = StockLossScaleOptimizer(
        inner_optimizer=inner, initial_scale=8.0, dynamic_growth_steps=3, name="scaler"
    )
    restored = StockLossScaleOptimizer.from_config(positional.get_config())
    for wrapper in positional, by_keyword, restored:
        assert type(wrapper) is keras_opt.LossScaleOptimizer
        assert (wrapper.initial_scale, wrapper.dynamic_growth_steps) == (8.0, 3)
        assert (wrapper.name, wrapper.min_scale) == ("scaler", 2.0**-24)


@pytest.mark.parametrize("is_traced", [False, True])
def test_first_apply_converts_wrapper_whose_multi_optimizer_selects_a_fused_member(is_traced):
    member, weight = create_optimizer("sgd", learning_rate=1.0), keras.Variable(0.0)
    wrapper = StockLossScaleOptimizer(keras.optimizers.MultiOptimizer(lambda _: member), 8.0)

    def run_step(gradient):
        wrapper.apply([gradient], [weight])

    run_step = tf.function(run_step) if is_traced else run_step
    for gradient in 8.0, np.inf, 8.0:
        run_step(tf.constant(gradient))
    assert type(wrapper) is keras_opt.LossScaleOptimizer
    assert_close(read_values([weight, wrapper.dynamic_scale, wrapper.skipped_steps]), [-3, 4, 1], 0)


@pytest.mark.parametrize(
    "create_inner",
    [
        lambda: create_optimizer("sgd", "stock"),
        lambda: create_multi_optimizer("stock"),
        lambda: keras.optimizers.MultiOptimizer(select_stock_member),
    ],
    ids=["sgd", "multi", "callable_multi"],
)
def test_stock_optimizer_keeps_stock_wrapper(create_inner):
    model = compile_mixed_model(inner := create_inner())
    model.optimizer.build(model.trainable_variables)
    assert type(model.optimizer) is StockLossScaleOptimizer
    assert type(inner).__module__.startswith("keras.")
    assert "build" not in vars(model.optimizer)
    assert "min_scale" not in model.optimizer.get_config()


def test_stock_signature_is_unchanged():
    expected = ["inner_optimizer", "initial_scale", "dynamic_growth_steps", "name", "kwargs"]
    assert list(inspect.signature(StockLossScaleOptimizer).parameters) == expected


def test_import_replaces_exactly_one_attribute_of_keras():
    script = """
import sys, keras
def snapshot():
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("keras.src")]
    classes = {x for m in modules for x in vars(m).values() if type(x) is type}
    return {(x, k): v for x in [*modules, *classes] for k, v in vars(x).items() if callable(v)}
before = snapshot()
import keras_opt
owners = {owner for owner, _ in before}
for (owner, name), value in snapshot().items():
    if owner in owners and before.get((owner, name)) is not value:
        print(owner.__name__, name)
"""
    output = run_python("-c", script)
    assert output.splitlines() == ["LossScaleOptimizer __init__"]


def test_subclass_of_stock_wrapper_rejects_only_fused_optimizers():
    class CustomWrapper(StockLossScaleOptimizer):
        def __init__(self, create_inner):
            super().__init__(create_inner())

    assert type(CustomWrapper(keras.optimizers.SGD)) is CustomWrapper
    for create_inner in keras_opt.SGD, create_multi_optimizer:
        with pytest.raises(TypeError, match=r"CustomWrapper.*keras_opt\.LossScaleOptimizer"):
            CustomWrapper(create_inner)
    wrapper = CustomWrapper(INNER_FACTORIES["callable_multi"])
    with pytest.raises(TypeError, match=r"keras_opt\.LossScaleOptimizer"):
        wrapper.build([keras.Variable(0.0)])


def test_unfuse_of_compiled_optimizer_gives_stock_objects():
    unfused = keras_opt.unfuse(compile_mixed_model(create_optimizer("adam")).optimizer)
    assert type(unfused) is StockLossScaleOptimizer
    assert type(unfused.inner_optimizer) is keras.optimizers.Adam
    assert keras_opt.fuse(unfused).min_scale == 2.0**-24
    assert keras_opt.fuse(unfused, min_scale=2.0).min_scale == 2.0
