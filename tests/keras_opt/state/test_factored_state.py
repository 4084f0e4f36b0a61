"""Adafactor keeps no full-size state for a matrix, yet exchanges its state with the stock class."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import (
    apply_gradients,
    create_gradients,
    create_model,
    create_variables,
    fit_model,
    read_values,
)

# A warning would mean that state was skipped or starts afresh.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
parametrize_wrapped = pytest.mark.parametrize("is_wrapped", [False, True], ids=["bare", "wrapped"])
MODULES = {"stock": keras.optimizers, "fused": keras_opt}
SHAPES = [(9, 5), (5,), (), (3, 4, 25)]


def create_optimizer(library, is_wrapped=False, **arguments):
    optimizer = MODULES[library].Adafactor(0.25, **arguments)
    return MODULES[library].LossScaleOptimizer(optimizer, 1.0) if is_wrapped else optimizer


def create_built_model(optimizer, seed=0):
    model = create_model(seed=seed)
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    return model


def train_model(model, seed):
    weights = model.trainable_variables
    return apply_gradients(model.optimizer, weights, create_gradients(weights, 2, seed))


def test_variables_omit_only_the_velocity_of_matrices():
    weights, stock, fused = create_variables(SHAPES), *map(create_optimizer, MODULES)
    stock.build(weights)
    fused.build(weights)
    expected = [(x.shape, x.dtype) for x in stock.variables if x.shape not in [(9, 5), (3, 4, 25)]]
    assert [(x.shape, x.dtype) for x in fused.variables] == expected
    assert len({x.path for x in fused.variables}) == len(expected)


@parametrize_wrapped
@pytest.mark.parametrize(
    ("source_library", "target_library", "kind"),
    [
        ("stock", "fused", "weights"),
        ("fused", "stock", "weights"),
        ("fused", "fused", "weights"),
        ("stock", "fused", "checkpoint"),
        ("fused", "fused", "checkpoint"),
    ],
)
def test_training_resumes_from_file(source_library, target_library, kind, is_wrapped, tmp_path):
    source = create_built_model(create_optimizer(source_library, is_wrapped))
    target = create_built_model(create_optimizer(target_library, is_wrapped), seed=1)
    train_model(source, seed=1)
    if kind == "weights":
        source.save_weights(tmp_path / "model.weights.h5")
        target.load_weights(tmp_path / "model.weights.h5")
    else:
        path = tf.train.Checkpoint(model=source, optimizer=source.optimizer).write(tmp_path / "c")
        tf.train.Checkpoint(model=target, optimizer=target.optimizer).read(path).expect_partial()
    tolerance = 0 if source_library == target_library else 1e-5
    assert_close(train_model(target, seed=2), train_model(source, seed=2), tolerance)


@parametrize_wrapped
@pytest.mark.parametrize("library", MODULES)
def test_file_loads_with_or_without_wrapper(library, is_wrapped, tmp_path):
    source = create_built_model(create_optimizer(library, is_wrapped))
    target = create_built_model(create_optimizer("fused", not is_wrapped), seed=1)
    train_model(source, seed=1)
    source.save_weights(tmp_path / "model.weights.h5")
    target.load_weights(tmp_path / "model.weights.h5")
    assert_close(train_model(target, seed=2), train_model(source, seed=2), 1e-5)


@pytest.mark.parametrize("step_count", [0, 2])
def test_file_has_the_variables_of_stock_class(step_count):
    stores = {library: {} for library in MODULES}
    for library, store in stores.items():
        weights, optimizer = create_variables(SHAPES), create_optimizer(library)
        optimizer.build(weights)
        apply_gradients(optimizer, weights, create_gradients(weights, step_count))
        optimizer.save_own_variables(store)
    assert list(stores["fused"]) == list(stores["stock"])
    assert_close(list(stores["fused"].values()), list(stores["stock"].values()), 1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "bfloat16"])
def test_saved_and_copied_models_resume_exactly(policy, tmp_path):
    model = create_model(policy)
    model.compile(keras_opt.Adafactor(0.1, gradient_accumulation_steps=3), "mse")
    fit_model(model)
    model.save(tmp_path / "model.keras")
    copies = [keras.saving.load_model(tmp_path / "model.keras"), copy.deepcopy(model)]
    expected = train_model(model, seed=1)
    for copied in copies:
        assert_bitwise_equal(train_model(copied, seed=1), expected)


@parametrize_wrapped
def test_conversions_keep_state(is_wrapped):
    expected, model = (create_built_model(create_optimizer("stock", is_wrapped)) for _ in range(2))
    conversions = [keras_opt.fuse, lambda x: keras_opt.fuse(x, skip_nonfinite=False)]
    for trained in expected, model:
        train_model(trained, seed=0)
    for seed, convert in enumerate([*conversions, keras_opt.unfuse], 1):
        model.optimizer = convert(model.optimizer)
        assert_close(train_model(model, seed), train_model(expected, seed), 1e-5)
    assert_close(read_values(model.optimizer.variables), read_values(expected.optimizer.variables))


@pytest.mark.parametrize("source_library", MODULES)
def test_set_weights_accepts_both_layouts(source_library):
    """If all weights are half-precision matrices, both lists have the same length."""
    source, target = create_optimizer(source_library), create_optimizer("fused")
    weights = create_variables([(4, 3), (2, 5)], "bfloat16")
    apply_gradients(source, weights, create_gradients(weights, 1))
    target.build(weights)
    values = [np.float32(x) for x in read_values(source.variables)]
    target.set_weights(values)
    expected = values if source_library == "fused" else [x for x in values if x.ndim < 2]
    assert_close(read_values(target.variables[: len(expected)]), expected, 0)


@pytest.mark.parametrize("libraries", [("stock", "fused"), ("fused", "stock")])
def test_member_of_multi_optimizer_resumes_from_file(libraries, tmp_path):
    def create_multi_optimizer(library):
        members = {".*first.*": create_optimizer(library)}
        return keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(create_optimizer(library), members)
        )

    source, target = (create_built_model(create_multi_optimizer(x)) for x in libraries)
    train_model(source, seed=1)
    source.save_weights(tmp_path / "model.weights.h5")
    target.load_weights(tmp_path / "model.weights.h5")
    assert_close(train_model(target, seed=2), train_model(source, seed=2), 1e-5)


def test_subclass_can_use_the_update_step_of_keras():
    class CopiesKeras(keras_opt.Adafactor):
        def update_step(self, gradient, variable, learning_rate):
            keras.optimizers.Adafactor.update_step(self, gradient, variable, learning_rate)

    actual, expected = map(create_built_model, (CopiesKeras(0.25), create_optimizer("stock")))
    with pytest.warns(UserWarning, match="runs in plain TensorFlow"):
        values = train_model(actual, seed=1)
    assert_close(values, train_model(expected, seed=1), 1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_saved_model_continues_training(jit_compile, tmp_path):
    module = tf.Module()
    module.optimizer, module.weights = create_optimizer("fused"), create_variables(SHAPES)
    (gradients,) = create_gradients(module.weights, 1)
    module.optimizer.apply(gradients, module.weights)

    @tf.function(input_signature=[], jit_compile=jit_compile)
    def train():
        module.optimizer.apply([-3 * g for g in gradients], module.weights)
        return [tf.convert_to_tensor(x) for x in module.weights]

    module.train = train
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_bitwise_equal(read_values(loaded.train()), read_values(train()))
