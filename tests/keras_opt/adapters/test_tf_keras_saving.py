"""A `tf_keras` model resumes exactly from each kind of file."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keras_opt
from tests.support.assertions import assert_bitwise_equal
from tests.support.subprocesses import run_python
from tests.support.tf_keras_models import create_data, create_model, fit_model, train_model
from tests.support.training import read_values

CONFIGS = {
    "schedule": ("float32", {"learning_rate": tf_keras.optimizers.schedules.CosineDecay(0.1, 9)}),
    "loss_scale": ("mixed_float16", {"gradient_accumulation_steps": 3}),
    "masters": ("float16", {"state_dtype": "bfloat16"}),
}


def create_adapter(config_name):
    optimizer = keras_opt.AdamW(**{"learning_rate": 0.05, **CONFIGS[config_name][1]})
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return keras_opt.as_tf_keras_optimizer(optimizer)


def resume_training(model):
    fit_model(model)
    return read_values([*model.weights, *model.optimizer.variables])


@pytest.mark.parametrize("config_name", CONFIGS)
def test_model_resumes_from_each_format(config_name, tmp_path):
    policy = CONFIGS[config_name][0]
    model = train_model(create_adapter(config_name), policy)
    model_names = ["model.keras", "saved_model", "model.h5"]
    weight_names = ["checkpoint", "model.weights.h5"]
    for name in model_names:
        model.save(str(tmp_path / name))
    for name in weight_names:
        model.save_weights(str(tmp_path / name))
    expected = resume_training(model)

    for name in model_names:
        assert_bitwise_equal(resume_training(tf_keras.models.load_model(tmp_path / name)), expected)
    for name in weight_names:
        restored = create_model(policy)
        restored.compile(create_adapter(config_name), "mse")
        if name != "checkpoint":
            restored.optimizer.build(restored.trainable_variables)
        restored.load_weights(str(tmp_path / name))
        assert_bitwise_equal(resume_training(restored), expected)


def test_checkpoint_of_built_adapter_is_consumed(tmp_path):
    model = train_model(create_adapter("schedule"))
    path = tf.train.Checkpoint(model).write(str(tmp_path / "checkpoint"))
    restored = train_model(create_adapter("schedule"), epochs=2)
    tf.train.Checkpoint(restored).read(path).assert_consumed()
    assert_bitwise_equal(*(read_values(x.optimizer.variables) for x in (restored, model)))


def test_exported_train_step_continues_training(tmp_path):
    module, (x, y) = tf.Module(), create_data()
    module.model = model = train_model(create_adapter("schedule"))

    @tf.function(input_signature=[])
    def run_step():
        model.optimizer.minimize(lambda: tf.reduce_mean((model(x) - y) ** 2), model.weights)
        return model(x)

    module.run_step = run_step
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_array_equal(loaded.run_step(), run_step())


def test_new_process_loads_model_after_importing_keras_opt_first(tmp_path):
    train_model(create_adapter("schedule")).save(str(tmp_path / "model.h5"))
    program = """if True:
        import sys, keras_opt
        assert "tf_keras" not in sys.modules
        import tf_keras
        print(tf_keras.models.load_model("model.h5").optimizer.iterations.numpy())"""
    assert run_python("-c", program, cwd=tmp_path) == "4\n"


@pytest.mark.parametrize("family", [tf_keras.optimizers, tf_keras.optimizers.legacy])
def test_checkpoint_of_tf_keras_optimizer_restores_weights_and_warns(family, tmp_path):
    model, restored = train_model(family.Adam()), create_model()
    model.save_weights(str(tmp_path / "checkpoint"))
    restored.compile(keras_opt.Adam(), "mse")
    with pytest.warns(UserWarning, match="state of a `tf_keras` optimizer"):
        restored.load_weights(str(tmp_path / "checkpoint")).expect_partial()
    assert_bitwise_equal(restored.get_weights(), model.get_weights())


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
def test_hdf5_file_has_masters_of_weights_and_averages(tmp_path):
    model = train_model(keras_opt.as_tf_keras_optimizer(keras_opt.Adam(use_ema=True)), "float16")
    model.save(str(tmp_path / "model.h5"))
    loaded = tf_keras.models.load_model(str(tmp_path / "model.h5"))
    assert_bitwise_equal(*(read_values(x.optimizer.variables) for x in (loaded, model)))
