"""Training resumes from saved files bitwise, and stock and fused optimizers share files."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.subprocesses import run_python
from tests.support.training import (
    apply_gradients,
    create_gradients,
    create_model,
    create_optimizer,
    create_variables,
    fit_model,
    read_values,
    snapshot_state,
)

CONFIGS = {
    "float32": ("float32", {"gradient_accumulation_steps": 3, "nesterov": True}),
    "masters": ("bfloat16", {"amsgrad": True, "use_ema": True}),
    "int8": ("float32", {"state_dtype": "int8"}),
    "bfloat16": ("float16", {"state_dtype": "bfloat16"}),
}


def create_compiled_model(config_name, backend="fused", seed=0, exclude=True, wrapper_class=None):
    policy, arguments = CONFIGS[config_name]
    model = create_model(policy, seed, width=70)
    if backend == "stock":
        arguments = {k: v for k, v in arguments.items() if k not in ("nesterov", "state_dtype")}
    optimizer = create_optimizer("adamw", backend, epsilon=1e-3, **arguments)
    if exclude:
        optimizer.exclude_from_weight_decay([model.layers[0].kernel], ["bias"])
    model.compile(wrapper_class(optimizer, 8.0, 3) if wrapper_class else optimizer, "mse")
    return model


def snapshot_model_state(model):
    return snapshot_state(model.optimizer, model.trainable_variables)


@pytest.mark.parametrize("config_name", CONFIGS)
@pytest.mark.parametrize(
    "wrapper_class", [None, keras_opt.LossScaleOptimizer], ids=["unwrapped", "wrapped"]
)
def test_every_file_format_resumes_bitwise(config_name, wrapper_class, tmp_path):
    model = create_compiled_model(config_name, wrapper_class=wrapper_class)
    fit_model(model)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(
        str(tmp_path / "c")
    )

    # These models load their weight decay exclusions from the files.
    from_weights, from_checkpoint = (
        create_compiled_model(config_name, seed=1, exclude=False, wrapper_class=wrapper_class)
        for _ in "ab"
    )
    from_weights.optimizer.build(from_weights.trainable_variables)
    from_weights.load_weights(tmp_path / "model.weights.h5")
    # This optimizer is not built yet, so each variable is restored when it is created.
    tf.train.Checkpoint(model=from_checkpoint, optimizer=from_checkpoint.optimizer).read(checkpoint)
    restored_models = [
        keras.saving.load_model(tmp_path / "model.keras"),
        from_weights,
        from_checkpoint,
    ]
    fit_model(model)
    for restored in restored_models:
        fit_model(restored)
        assert type(restored.optimizer) is type(model.optimizer)
        assert_bitwise_equal(snapshot_model_state(restored), snapshot_model_state(model))


@pytest.mark.parametrize("config_name", CONFIGS)
@pytest.mark.parametrize("backends", [("stock", "fused"), ("fused", "stock")], ids="-to-".join)
def test_weights_files_transfer_state_between_stock_and_fused(config_name, backends, tmp_path):
    wrappers = {"stock": keras.optimizers.LossScaleOptimizer, "fused": keras_opt.LossScaleOptimizer}
    source, target = (
        create_compiled_model(
            config_name,
            backend,
            seed,
            wrapper_class=wrappers[backend] if config_name in ("float32", "int8") else None,
        )
        for seed, backend in enumerate(backends)
    )
    fit_model(source)
    source.save_weights(tmp_path / "model.weights.h5")
    target.optimizer.build(target.trainable_variables)
    target.load_weights(tmp_path / "model.weights.h5")
    saved, loaded = {}, {}
    source.optimizer.save_own_variables(saved)
    target.optimizer.save_own_variables(loaded)
    assert int(target.optimizer.iterations) > 0
    for name, value in saved.items():
        a, b = np.float64(value), np.float64(loaded[name])
        np.testing.assert_allclose(
            b, a, 0 if config_name == "float32" else 0.07, 1e-4 * np.abs(a).max() + 1e-7
        )
    assert np.isfinite(fit_model(target)["loss"]).all()


def test_explicit_exclusions_override_saved_exclusions(tmp_path):
    source = create_compiled_model("float32")
    fit_model(source)
    source.save_weights(tmp_path / "model.weights.h5")
    target = create_compiled_model("float32", exclude=False)
    target.optimizer.exclude_from_weight_decay(var_names="kernel")
    target.optimizer.build(target.trainable_variables)
    target.load_weights(tmp_path / "model.weights.h5")
    assert target.optimizer.get_config()["weight_options"][0]["positions"] == [0, 2, 4]


def create_optimizer_with_options(model):
    optimizer = create_optimizer(
        "adamw", weight_decay=keras.optimizers.schedules.CosineDecay(0.5, 9)
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.set_weight_options([model.layers[1].kernel], l2=0.1)
    scale_schedule = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.0, 0.5])
    optimizer.set_weight_options(var_names=["first/"], learning_rate_scale=scale_schedule)
    return optimizer


def round_trip_json(optimizer):
    return keras.optimizers.deserialize(
        json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    )


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    "clone", [round_trip_json, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_weight_options_are_preserved_by_copy(clone, built):
    model, other = create_model(), create_model()
    optimizer = create_optimizer_with_options(model)
    if built:
        optimizer.build(model.trainable_variables)
    restored = clone(optimizer)
    batches = create_gradients(model.trainable_variables, 4)
    expected = apply_gradients(optimizer, model.trainable_variables, batches)
    assert_bitwise_equal(apply_gradients(restored, other.trainable_variables, batches), expected)


def test_weight_options_are_saved_before_first_step(tmp_path):
    model = create_model()
    model.compile(create_optimizer_with_options(model), "mse")
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        restored = keras.saving.load_model(tmp_path / "model.keras")
    fit_model(model)
    fit_model(restored)
    assert_bitwise_equal(snapshot_model_state(restored), snapshot_model_state(model))


def test_incompatible_state_is_rejected_before_any_write():
    fused, other = create_optimizer("adam"), create_optimizer("adam")
    apply_gradients(fused, weights := create_variables([(2,), (3,)]), create_gradients(weights, 1))
    apply_gradients(
        other, other_weights := create_variables([(2,), (4,)]), create_gradients(other_weights, 2)
    )
    before = read_values(fused.variables)
    with pytest.raises(ValueError, match="w1_momentum"):
        fused.set_weights(read_values(other.variables))
    assert_bitwise_equal(read_values(fused.variables), before)


def test_exported_model_loads_without_tf_ops(tmp_path):
    model = create_compiled_model("int8")
    fit_model(model)
    model.export(tmp_path / "exported", verbose=False)
    tf.saved_model.save(model, str(tmp_path / "full_model"))
    program = (
        "import sys, tensorflow as tf; tf.saved_model.load('full_model');"
        "model = tf.saved_model.load('exported'); print(float(model.serve(tf.ones([1, 6]))[0, 0]));"
        "assert 'tf_ops' not in sys.modules"
    )
    output = run_python("-c", program, cwd=tmp_path)
    assert float(output) == pytest.approx(float(model(np.ones((1, 6)))[0, 0]), 1e-5)


def test_saved_model_runs_training_step(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable([1.0, 2.0], dtype=tf.bfloat16)
    module.optimizer = keras_opt.LossScaleOptimizer(
        create_optimizer("adamw", global_clipnorm=1.0), 1.0
    )
    module.optimizer.build([module.weight])
    module.step = tf.function(
        lambda g: module.optimizer.apply([g]), input_signature=[tf.TensorSpec([2])]
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for instance in [module, loaded] * 5:
        instance.step(tf.ones([2]))
    assert module.weight[0] < 1
    assert_bitwise_equal(read_values([loaded.weight]), read_values([module.weight]))


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_model_with_layer_frozen_after_build_loads(tmp_path):
    model, optimizer = create_model(), create_optimizer("adamw")
    optimizer.exclude_from_weight_decay([layer.bias for layer in model.layers])
    optimizer.set_weight_options(var_names="first/", l2=0.1)
    model.compile(optimizer, "mse")
    fit_model(model)
    model.layers[0].trainable = False
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="'first/'.*frozen"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [
        override["positions"] for override in loaded.optimizer.get_config()["weight_options"]
    ] == [
        [1, 3],
        [],
    ]


def test_config_resolves_patterns_again_for_different_weights():
    weights, optimizer = create_variables([(2, 2), (2,)]), create_optimizer("sgd")
    optimizer.set_weight_options(var_names="w1", learning_rate_scale=0)
    optimizer.build(weights)
    before = read_values(weights)
    apply_gradients(round_trip_json(optimizer), weights[::-1], [[tf.ones([2]), tf.ones([2, 2])]])
    assert_close(weights, [before[0] - 0.01, before[1]])


@pytest.mark.parametrize(
    "wrapper_class", [keras.optimizers.LossScaleOptimizer, keras_opt.LossScaleOptimizer]
)
def test_wrapped_nadam_has_stock_layout_and_restores_momentum_product(wrapper_class, tmp_path):
    model = create_model()
    stock = keras.optimizers.LossScaleOptimizer(create_optimizer("nadam", "stock"))
    model.compile(wrapper_class(create_optimizer("nadam")), "mse")
    fit_model(model)
    apply_gradients(
        stock,
        weights := create_variables([w.shape for w in model.weights]),
        create_gradients(weights, 1),
    )
    # Keras's list omits the momentum product here. Ours ends with it, for `get_state_tree`.
    *stock_entries, product = keras_opt.fuse(stock).variables
    assert len(model.optimizer.variables) == len(stock.variables) + 1
    assert_bitwise_equal(read_values(stock_entries), read_values(stock.variables))
    assert product.numpy() == stock.inner_optimizer._u_product.numpy()
    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    fit_model(model)
    fit_model(restored)
    assert_bitwise_equal(snapshot_model_state(restored), snapshot_model_state(model))


def test_wrapped_multi_optimizer_restores_int8_state(tmp_path):
    model = create_model(width=70)
    optimizer_map = keras.optimizers.OptimizerMap(create_optimizer("adam", state_dtype="int8"))
    model.compile(
        keras_opt.LossScaleOptimizer(keras.optimizers.MultiOptimizer(optimizer_map)), "mse"
    )
    fit_model(model)
    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    fit_model(model)
    fit_model(restored)
    assert_bitwise_equal(restored.get_weights(), model.get_weights())
