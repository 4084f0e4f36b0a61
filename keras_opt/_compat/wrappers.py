"""Unwraps the optimizers that contain other optimizers, and converts one into another in place."""

import keras


def unwrap_loss_scale(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the inner optimizer of a `LossScaleOptimizer`, or any other optimizer itself."""
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_wrapper else optimizer


def unwrap_adapter(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the optimizer inside the result of `as_tf_keras_optimizer`, or any other itself."""
    return getattr(optimizer, "fused_optimizer", optimizer)


def get_member_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the members of a `MultiOptimizer`, or a list of just `optimizer`."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def has_pending_members(optimizer: object) -> bool:
    """Returns whether `optimizer` is a `MultiOptimizer` to which `build` may add members."""
    return isinstance(optimizer, keras.optimizers.MultiOptimizer) and not optimizer.built


def set_class(optimizer: keras.Optimizer, cls: type) -> None:
    """Changes the class of `optimizer`, bypassing the attribute tracking of Keras."""
    object.__setattr__(optimizer, "__class__", cls)


def reconstruct(
    optimizer: keras.Optimizer, cls: type[keras.Optimizer], /, *args: object, **kwargs: object
) -> None:
    """Turns `optimizer` into `cls(*args, **kwargs)`, for a caller that cannot return an object."""
    vars(optimizer).clear()
    set_class(optimizer, cls)
    cls.__init__(optimizer, *args, **kwargs)


def make_alias(optimizer: keras.Optimizer, target: keras.Optimizer) -> None:
    """Turns `optimizer` into an object that shares the class and every attribute of `target`."""
    set_class(optimizer, type(target))
    object.__setattr__(optimizer, "__dict__", vars(target))


def list_model_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the optimizers of a Keras or `tf_keras` model, without their adapter or wrappers."""
    outer = unwrap_adapter(getattr(model, "optimizer", None))
    return get_member_optimizers(unwrap_loss_scale(outer))
