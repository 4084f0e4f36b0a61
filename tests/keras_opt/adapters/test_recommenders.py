"""A TensorFlow Recommenders retrieval model, which needs a process with `TF_USE_LEGACY_KERAS`."""

import json
import subprocess
import sys

import pytest

from tests.support.assertions import assert_close
from tests.support.subprocesses import create_environment


def test_retrieval_model_matches_tf_keras_and_example_learns():
    command = [sys.executable, "-m", "tests.support.recommender_job"]
    results = json.loads(subprocess.check_output(command, env=create_environment(), timeout=300))
    for name in "Adagrad", "Adam":
        actual, expected = results[name]
        assert_close(actual, expected, 1e-4)
        assert actual[-1] < 0.95 * actual[0]

    recall = results["recall"]
    assert recall["keras_opt Adam"] == pytest.approx(recall["tf_keras Adam"], abs=0.01)
    assert recall["keras_opt lazy Adam"] > recall["most imported"] + 0.05
