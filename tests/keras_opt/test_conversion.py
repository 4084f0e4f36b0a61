"""`fuse` and `unfuse`."""

import keras
import numpy as np
import pytest

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.training import (
    OPTIMIZER_CONFIGS,
    apply_gradients,
    create_gradients,
    create_model,
    create_optimizer,
    create_variables,
    fit_model,
    read_values,
    snapshot_state,
)


@pytest.mark.parametrize("config_name", OPTIMIZER_CONFIGS)
def test_fuse_and_unfuse_continue_training(config_name):
    def create_weights_and_optimizer():
        weights = create_variables()
        optimizer = create_optimizer(
            config_name, "stock", weight_decay=0.5, learning_rate=lambda: 0.01
        )
        optimizer.exclude_from_weight_decay([weights[0]], ["w1"])
        return weights, optimizer

    weights, optimizer = create_weights_and_optimizer()
    batches = create_gradients(weights, 6)
    expected = apply_gradients(optimizer, weights, batches)
    weights, optimizer = create_weights_and_optimizer()
    for i, convert in enumerate([keras_opt.fuse, keras_opt.unfuse, keras_opt.fuse]):
        optimizer = convert(optimizer)
        assert type(optimizer) is type(create_optimizer(config_name, "stock" if i % 2 else "fused"))
        apply_gradients(optimizer, weights, batches[2 * i : 2 * i + 2])
    assert_close(read_values(weights), expected)


def test_fuse_and_unfuse_convert_loss_scale_optimizer():
    weights = create_variables()
    stock = keras.optimizers.LossScaleOptimizer(create_optimizer("adam", "stock"), 4.0, 2)
    apply_gradients(stock, weights, create_gradients(weights, 3))
    fused = keras_opt.fuse(stock)
    assert (type(fused), type(fused.inner_optimizer)) == (
        keras_opt.LossScaleOptimizer,
        keras_opt.Adam,
    )
    unfused = keras_opt.unfuse(fused)
    assert unfused.get_config() == stock.get_config()
    assert_bitwise_equal(read_values(fused.variables), read_values(stock.variables))
    assert_bitwise_equal(read_values(unfused.variables), read_values(stock.variables))


def test_fuse_accepts_name_and_rejects_unsupported_optimizers():
    class CustomAdam(keras.optimizers.Adam):
        pass

    assert type(keras_opt.fuse("adam", lazy=True)) is keras_opt.Adam
    for optimizer in CustomAdam(), keras.optimizers.LossScaleOptimizer(CustomAdam()):
        with pytest.raises(ValueError, match="no fused equivalent"):
            keras_opt.fuse(optimizer)
    with pytest.raises(ValueError, match="nesterov"):
        keras_opt.unfuse(keras_opt.Adam(nesterov=True))


@keras.saving.register_keras_serializable("tests")
def select_new_optimizer(variable):
    return create_optimizer("nadam" if "head" in variable.path else "momentum", "stock")


def create_optimizer_map():
    members = {".*head.*": create_optimizer("nadam", "stock")}
    return keras.optimizers.OptimizerMap(create_optimizer("momentum", "stock"), members)


def compile_multi_optimizer(optimizer_map):
    model = create_model()
    model.compile(keras.optimizers.MultiOptimizer(optimizer_map, loss_scale_factor=4.0), "mse")
    return model


@pytest.fixture(scope="module")
def multi_optimizer_weights():
    model = compile_multi_optimizer(create_optimizer_map())
    fit_model(model, 3)
    return model.get_weights()


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(
    "create_map", [create_optimizer_map, lambda: select_new_optimizer], ids=["map", "callable"]
)
def test_multi_optimizer_continues_training(
    create_map, is_built, multi_optimizer_weights, tmp_path
):
    model = compile_multi_optimizer(create_map())
    if is_built:
        fit_model(model)
    model.compile(keras_opt.fuse(model.optimizer, skip_nonfinite=True), "mse")
    fit_model(model, 2 - is_built)
    assert {type(x) for x in model.optimizer.optimizers} == {keras_opt.SGD, keras_opt.Nadam}
    assert all(member.skip_nonfinite for member in model.optimizer.optimizers)
    assert keras_opt.fuse(model.optimizer) is model.optimizer
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="skip_nonfinite"):
        model.compile(keras_opt.unfuse(model.optimizer), "mse")
    fit_model(model)
    assert model.optimizer.iterations.numpy() == 12
    assert {type(x).__module__.split(".")[0] for x in model.optimizer.optimizers} == {"keras"}
    assert_close(model.get_weights(), multi_optimizer_weights)


def test_members_created_during_fit_receive_the_loss_scale_factor(multi_optimizer_weights):
    model = compile_multi_optimizer(
        lambda variable: create_optimizer("nadam" if "head" in variable.path else "momentum")
    )
    fit_model(model, 3)
    assert_close(model.get_weights(), multi_optimizer_weights)


def test_fuse_converts_multi_optimizer_inside_loss_scale_optimizer():
    multi = keras.optimizers.MultiOptimizer(create_optimizer_map())
    for cls in keras.optimizers.LossScaleOptimizer, keras_opt.LossScaleOptimizer:
        fused = keras_opt.fuse(cls(multi, 8.0))
        assert (type(fused), fused.initial_scale) == (keras_opt.LossScaleOptimizer, 8.0)
        assert list(map(type, fused.inner_optimizer.optimizers)) == [keras_opt.Nadam, keras_opt.SGD]


@pytest.mark.parametrize("config_name", ["adamw", "nadam"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_fused_optimizer_with_other_arguments_continues_exactly(config_name, is_wrapped):
    def train(convert):
        weights = create_variables(dtype="bfloat16")
        optimizer = create_optimizer(config_name, weight_decay=0.5, use_ema=True)
        optimizer.exclude_from_weight_decay(weights[:1])
        optimizer.set_weight_options(var_names="w1", learning_rate_scale=0.5)
        if is_wrapped:
            optimizer = keras_opt.LossScaleOptimizer(optimizer, 4.0, 2, min_scale=2.0)
        batches = create_gradients(weights, 5)
        apply_gradients(optimizer, weights, batches[:3])
        optimizer = convert(optimizer)
        apply_gradients(optimizer, weights, batches[3:])
        assert not is_wrapped or optimizer.min_scale == 2.0
        return snapshot_state(optimizer, weights)

    def assign_arguments(optimizer):
        optimizer.learning_rate, optimizer.clipvalue = 0.125, 0.1
        return optimizer

    actual = train(lambda optimizer: keras_opt.fuse(optimizer, learning_rate=0.125, clipvalue=0.1))
    assert_bitwise_equal(actual, train(assign_arguments))


def test_fuse_converts_state_dtype_and_leaves_its_argument():
    weights, source = create_variables([(64, 80)]), create_optimizer("adam")
    apply_gradients(source, weights, create_gradients(weights, 2))
    expected = read_values(source.variables)
    converted = keras_opt.fuse(source, state_dtype="int8")
    assert [x.dtype for x in converted.variables[2:]] == ["int8"] * 2
    restored = keras_opt.fuse(converted, state_dtype=None)
    assert_close(read_values(restored.variables), expected, 0.05)
    assert_bitwise_equal(read_values(source.variables), expected)


def test_fuse_converts_to_rowwise_and_back():
    weights, source = [keras.Variable(np.ones((4, 6)), name="embeddings")], keras_opt.Adam()
    apply_gradients(source, weights, create_gradients(weights, 2))
    momentum, velocity = read_values(source.variables[2:])
    converted = keras_opt.fuse(source, rowwise=True)
    assert_close(read_values(converted.variables[2:]), [momentum, velocity.mean(1)], 1e-7)
    restored = keras_opt.fuse(converted, rowwise=False)
    expected = np.broadcast_to(velocity.mean(1, keepdims=True), (4, 6))
    assert_close(read_values(restored.variables[2:]), [momentum, expected], 1e-7)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
@pytest.mark.parametrize("module", [keras.optimizers, keras_opt], ids=["stock", "fused"])
def test_other_arguments_keep_the_state_of_each_rule(name, module):
    def train(convert):
        weights, optimizer = create_variables([(9, 5), (5, 7), (5,)]), getattr(module, name)(0.01)
        batches = create_gradients(weights, 4)
        apply_gradients(optimizer, weights, batches[:2])
        return apply_gradients(convert(optimizer), weights, batches[2:])

    actual = train(lambda optimizer: keras_opt.fuse(optimizer, clipnorm=1e9, skip_nonfinite=True))
    assert_close(actual, train(lambda optimizer: optimizer), 1e-4)


def test_fuse_converts_master_weight_bits():
    weights, source = create_variables([(300,)], "bfloat16"), create_optimizer("adam")
    apply_gradients(source, weights, create_gradients(weights, 2))
    expected = source.master_weight(weights[0])
    for bits in 24, 32:
        source = keras_opt.fuse(source, master_weight_bits=bits)
        assert source.variables[-1].dtype == {24: "int8", 32: "float32"}[bits]
        np.testing.assert_allclose(source.master_weight(weights[0]), expected, 2**-15)


@pytest.mark.parametrize("backend", ["fused", "stock"])
def test_argument_that_adds_state_keeps_the_other_state(backend):
    weights, source = create_variables([(5,)]), create_optimizer("adam", backend)
    apply_gradients(source, weights, create_gradients(weights, 2))
    with pytest.warns(UserWarning, match="velocity_hat"):
        converted = keras_opt.fuse(source, amsgrad=True, learning_rate=0.5)
    iterations, _, *moments = read_values(source.variables)
    assert_close(read_values(converted.variables), [iterations, 0.5, *moments, np.zeros(5)], 0)
