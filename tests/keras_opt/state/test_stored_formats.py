"""Files from earlier releases load, and training resumes with the recorded results."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import stored_formats
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.subprocesses import REPOSITORY_ROOT
from tests.support.training import read_values

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures"
FIXTURE_PATHS = [
    x
    for pattern in ("*.keras", "*.weights.h5", "*.index")
    for x in sorted(FIXTURE_DIRECTORY.glob(f"*/{pattern}"))
]


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_model_resumes_training(path):
    config_name = path.name.partition(".")[0]
    if path.suffix == ".keras":
        model = keras.saving.load_model(path)
    else:
        model = stored_formats.create_compiled_model(config_name)
        model.optimizer.build(model.trainable_variables)
        if path.suffix == ".h5":
            model.load_weights(path)
        else:
            stored_formats.create_checkpoint(model).read(str(path.with_suffix(""))).expect_partial()
    # The tolerance allows for TensorFlow's forward pass, whose rounding depends on the CPU.
    assert_close(
        [stored_formats.train_model(model)],
        [np.load(path.with_name("expected.npz"))[config_name]],
        2e-4,
    )


@pytest.mark.parametrize("version", ["format_1", "format_2", "format_2_extended"])
def test_stored_saved_model_matches_recorded_output(version):
    module = tf.saved_model.load(str(FIXTURE_DIRECTORY / version / "saved_model"))
    assert_close(
        [module.step(stored_formats.STEP_INPUT)],
        [np.load(FIXTURE_DIRECTORY / version / "expected.npz")["saved_model"]],
    )


@pytest.mark.parametrize(
    "file_name", ["format_1/masters", "format_2/masters", "format_2/masters.weights.h5"]
)
def test_stored_state_follows_its_weight_when_a_layer_is_frozen(file_name):
    path, states = str(FIXTURE_DIRECTORY / file_name), []
    for is_trainable in True, False:
        model = stored_formats.create_compiled_model("masters")
        model.layers[0].trainable = is_trainable
        model.optimizer.build(model.trainable_variables)
        if path.endswith(".h5"):
            model.load_weights(path)
        else:
            stored_formats.create_checkpoint(model).read(path).expect_partial()
        states.append(read_values([x for x in model.optimizer.variables if "kernel" in x.name]))
    assert len(states[0]) == 5 and all(value.any() for value in states[0])
    assert_bitwise_equal(*states)
