"""Keras configurations that keras_opt rejects at import."""

import subprocess
import sys

import keras
import pytest

from keras_opt._compat.environment import validate_environment
from tests.support.subprocesses import create_environment


def test_import_error_includes_fix_command():
    command = [sys.executable, "-c", "import keras_opt"]
    result = subprocess.run(
        command, env=create_environment(KERAS_BACKEND="jax"), capture_output=True
    )
    message = result.stderr.decode().rpartition("\nImportError: ")[2]
    assert "export KERAS_BACKEND=tensorflow" in message


def test_unsupported_backend_in_keras_json_is_rejected(monkeypatch):
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(ImportError, match="the backend is 'torch'"):
        validate_environment()
