"""Rejects environments in which these optimizers cannot train a model."""

import os


def validate_environment() -> None:
    """Raises an ImportError that names the variable to change, unless Keras 3 uses TensorFlow."""
    # Read the variable first, because importing Keras fails if its backend is not installed.
    backend = os.environ.get("KERAS_BACKEND")
    if backend in (None, "", "tensorflow"):
        import keras

        backend = keras.config.backend()
    if backend != "tensorflow":
        raise ImportError(
            f"keras-opt needs Keras's TensorFlow backend, but the backend is {backend!r}. "
            "Run `export KERAS_BACKEND=tensorflow` before starting Python."
        )
