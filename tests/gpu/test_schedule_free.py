"""`ScheduleFreeAdamW` through `fit` with its defaults, against the fallback path on the CPU."""

import keras
import pytest
import tensorflow as tf

import keras_opt
from tests.gpu.models import JIT_COMPILE_VALUES, assert_cuda_kernels_run, create_model, fit_model
from tests.support.assertions import assert_close
from tests.support.training import allow_fallback, create_optimizer


@allow_fallback
@pytest.mark.parametrize("jit_compile", JIT_COMPILE_VALUES)
def test_saved_model_continues_from_the_averages(jit_compile, tmp_path):
    model, arguments = create_model(), {"epsilon": 1e-4, "global_clipnorm": 0.5}
    with assert_cuda_kernels_run():
        optimizer = create_optimizer("schedule_free", **arguments)
        fit_model(model, optimizer, jit_compile=jit_compile)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(resumed.optimizer, keras_opt.ScheduleFreeAdamW)
    with assert_cuda_kernels_run():
        actual = fit_model(resumed)
    with tf.device("CPU"):
        optimizer = create_optimizer("schedule_free", "fallback", **arguments)
        expected = fit_model(create_model(), optimizer, epochs=4, jit_compile=False)
    assert_close(actual, expected, 1e-4)
