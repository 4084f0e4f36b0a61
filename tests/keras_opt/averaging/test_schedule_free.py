"""Which point the weights of `ScheduleFreeAdamW` hold in and after `fit`, and in saved files."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_opt
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.schedule_free import run_reference
from tests.support.training import create_gradients, create_model, create_variables, fit_model

ARGUMENTS = {"learning_rate": 0.05, "warmup_steps": 2, "weight_decay": 0.1}
INPUTS = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")


def compile_model(policy="float32", wrap=lambda optimizer: optimizer):
    model = create_model(policy)
    model.compile(wrap(keras_opt.ScheduleFreeAdamW(**ARGUMENTS)), "mse")
    return model


@pytest.fixture(scope="module")
def epoch_averages():
    """The reference's `x` after each of four epochs of `fit_model`."""
    model, averages = create_model(), []
    references = run_reference(model.weights, [], **ARGUMENTS)
    for _ in range(4):
        for x in np.split(INPUTS, 4):
            model.set_weights([reference.y for reference in references])
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - (x[:, :1] - x[:, 1:2])) ** 2)
            gradients = tape.gradient(loss, model.trainable_weights)
            for reference, gradient in zip(references, gradients, strict=True):
                reference.update(gradient)
        averages.append([np.float32(reference.x) for reference in references])
    return averages


def create_multi_optimizer(optimizer):
    other = keras_opt.ScheduleFreeAdamW(**ARGUMENTS)
    return keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(optimizer, {".*head.*": other})
    )


WRAPPERS = {
    "bare": lambda optimizer: optimizer,
    "loss_scale": keras_opt.LossScaleOptimizer,
    "multi": create_multi_optimizer,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_fit_and_a_loaded_model_end_with_the_averages(wrapper, epoch_averages, tmp_path):
    model = compile_model(wrap=WRAPPERS[wrapper])
    for expected in epoch_averages[:2]:
        fit_model(model)
        assert_close(model.get_weights(), expected)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_bitwise_equal(loaded.get_weights(), model.get_weights())
    fit_model(loaded, 2)
    assert_close(loaded.get_weights(), epoch_averages[3])


def resume_from_weights_file(source, target, path):
    source.save_weights(path / "model.weights.h5")
    target.optimizer.build(target.trainable_weights)
    target.load_weights(path / "model.weights.h5")


def resume_from_checkpoint(source, target, path):
    prefix = tf.train.Checkpoint(model=source).save(path / "checkpoint")
    tf.train.Checkpoint(model=target).restore(prefix)
    target.optimizer.build(target.trainable_weights)


@pytest.mark.parametrize("resume", [resume_from_weights_file, resume_from_checkpoint])
def test_saved_state_resumes(resume, epoch_averages, tmp_path):
    source, target = compile_model(), compile_model()
    fit_model(source)
    resume(source, target, tmp_path)
    fit_model(target)
    assert_close(target.get_weights(), epoch_averages[1])


def test_stock_file_replaces_the_sum_of_rates(tmp_path):
    stock, model = create_model(), compile_model()
    stock.compile(keras.optimizers.ScheduleFreeAdamW(0.05), "mse")
    fit_model(stock), fit_model(model, 2)
    resume_from_weights_file(stock, model, tmp_path)
    converted = keras_opt.fuse(stock.optimizer)
    assert_bitwise_equal(
        [x.numpy() for x in model.optimizer.variables], [x.numpy() for x in converted.variables]
    )


def test_train_on_batch_continues_after_fit(epoch_averages):
    model = compile_model()
    fit_model(model)
    for x in np.split(INPUTS, 4):
        model.train_on_batch(x, x[:, :1] - x[:, 1:2])
    model.optimizer.finalize_variable_values(model.trainable_weights)
    assert_close(model.get_weights(), epoch_averages[1])


@pytest.mark.parametrize("policy", ["float32", "bfloat16"])
def test_swap_does_not_change_training(policy):
    plain, swapped = compile_model(policy), compile_model(policy)
    fit_model(plain, 3)
    fit_model(swapped, 3, validate=True, callbacks=[keras_opt.SwapEMAWeights()])
    assert_bitwise_equal(swapped.get_weights(), plain.get_weights())
    assert_bitwise_equal(*([x.numpy() for x in m.optimizer.variables] for m in (swapped, plain)))


def test_swap_validates_on_the_averages(epoch_averages):
    callbacks = [keras_opt.SwapEMAWeights()]
    history = fit_model(compile_model(), 2, validate=True, callbacks=callbacks)
    reference = create_model()
    for loss, weights in zip(history["val_loss"], epoch_averages[:2], strict=True):
        reference.set_weights(weights)
        assert loss == pytest.approx(np.mean((reference(INPUTS) - INPUTS[:, :1]) ** 2), 1e-5)


def test_swap_after_fit_keeps_the_averages():
    model = compile_model()
    fit_model(model)
    expected = model.get_weights()
    model.predict(INPUTS, callbacks=[keras_opt.SwapEMAWeights()], verbose=0)
    assert_bitwise_equal(model.get_weights(), expected)


@pytest.mark.parametrize("swaps", [False, True])
def test_file_saved_during_fit_resumes_exactly(swaps, epoch_averages, tmp_path):
    model, path = compile_model(), str(tmp_path / "{epoch}.keras")
    callbacks = [keras.callbacks.ModelCheckpoint(path), *[keras_opt.SwapEMAWeights()] * swaps]
    fit_model(model, 2, validate=True, callbacks=callbacks)
    loaded = keras.saving.load_model(path.format(epoch=1))
    assert np.allclose(loaded.get_weights()[0], epoch_averages[0][0], atol=1e-5) == swaps
    fit_model(loaded)
    assert_bitwise_equal(loaded.get_weights(), model.get_weights())


def test_frozen_layer_keeps_its_average():
    model = compile_model()
    fit_model(model)
    layer = model.get_layer("first")
    layer.trainable, expected = False, layer.get_weights()
    model.compile(model.optimizer, "mse")
    fit_model(model)
    assert_bitwise_equal(layer.get_weights(), expected)


def test_clone_receives_the_averages(epoch_averages):
    model, clone = compile_model(), create_model(seed=1)
    for x in np.split(INPUTS, 4):
        model.train_on_batch(x, x[:, :1] - x[:, 1:2])
    training_values = model.get_weights()
    model.optimizer.finalize_variable_values(clone.trainable_weights)
    assert_close(clone.get_weights(), epoch_averages[0])
    assert_bitwise_equal(model.get_weights(), training_values)


def test_fit_under_a_strategy_ends_with_the_averages(mirrored_strategy, epoch_averages):
    with mirrored_strategy.scope():
        model = compile_model()
    fit_model(model)
    fit_model(model, 2, validate=True, callbacks=[keras_opt.SwapEMAWeights()])
    assert_close(model.get_weights(), epoch_averages[2])


def test_saved_model_step_continues_from_the_averages(tmp_path):
    module = tf.Module()
    module.weights, module.optimizer = create_variables(), keras_opt.ScheduleFreeAdamW(**ARGUMENTS)
    weights, batches = list(module.weights), create_gradients(module.weights, 4)
    references = run_reference(weights, batches, **ARGUMENTS)
    module.optimizer.build(weights)
    module.run_step = tf.function(lambda gradients: module.optimizer.apply(gradients))
    module.finalize = tf.function(lambda: module.optimizer.finalize_variable_values(weights))
    module.run_step(batches[0]), module.run_step(batches[1]), module.finalize()
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    loaded.run_step(batches[2]), loaded.run_step(batches[3]), loaded.finalize()
    assert_close(loaded.weights, [reference.x for reference in references])
