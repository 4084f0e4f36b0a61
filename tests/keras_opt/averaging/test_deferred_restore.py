"""A checkpoint that holds the averages resumes from the training weights, also before `build`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import keras_opt
from tests.support.assertions import assert_close

INPUTS = np.random.default_rng(0).integers(40, size=(16, 3))
TARGETS = np.sin(INPUTS.sum(1))


def create_model(library, optimizer, *, is_built=True):
    library.utils.set_random_seed(0)
    layers = library.layers
    inputs = [library.Input((3,), dtype="int32")] if is_built else []
    stack = [
        layers.Embedding(40, 8, name="table"),
        layers.Reshape((24,)),
        layers.Dense(1, name="head"),
    ]
    model = library.Sequential([*inputs, *stack])
    model.compile(optimizer, "mse")
    return model


def fit_model(model, epoch_count, callbacks=()):
    data = INPUTS, TARGETS
    model.fit(*data, 8, epoch_count, 0, list(callbacks), validation_data=data, shuffle=False)
    return model.get_weights()


@pytest.mark.parametrize("uses_ema", [False, True])
def test_checkpoint_from_swap_resumes_before_build(uses_ema, tmp_path):
    def create_checkpoint():
        optimizer_class = keras_opt.AdamW if uses_ema else keras_opt.ScheduleFreeAdamW
        optimizer = optimizer_class(0.05, use_ema=uses_ema, lazy=not uses_ema)
        return tf.train.Checkpoint(model=create_model(keras, optimizer), optimizer=optimizer)

    saved, restored, prefix = create_checkpoint(), create_checkpoint(), str(tmp_path / "state")
    saver = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch == 1 and saved.write(prefix)
    )
    expected = fit_model(saved.model, 3, [keras_opt.SwapEMAWeights(), saver])
    restored.read(prefix)
    assert not restored.optimizer.built
    assert_close(fit_model(restored.model, 1, [keras_opt.SwapEMAWeights()]), expected, 1e-5)


def test_unbuilt_tf_keras_model_resumes_on_every_replica(mirrored_strategy, tmp_path):
    with mirrored_strategy.scope():
        saved, restored = (
            create_model(tf_keras, keras_opt.ScheduleFreeAdamW(0.05, lazy=True), is_built=is_built)
            for is_built in (True, False)
        )
        fit_model(saved, 2)
        saved.save_weights(str(tmp_path / "state"))
        restored.load_weights(str(tmp_path / "state"))
    expected = fit_model(saved, 1)
    fit_model(restored, 1)
    for replica in range(2):
        assert_close([x.values[replica].numpy() for x in restored.weights], expected, 1e-5)
