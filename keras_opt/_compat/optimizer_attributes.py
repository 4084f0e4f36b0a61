"""Reads and writes the private attributes of Keras's optimizers."""

from collections.abc import Callable, Hashable, Sequence

import keras
import tensorflow as tf
from keras.src.utils.tracking import no_automatic_dependency_tracking

from keras_opt._compat.sessions import is_building_session_graph, remove_from_global_variables
from keras_opt._compat.variables import Variable, get_variable_key, unwrap_variable


def get_call_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """Returns the variable that counts calls of `apply`, whereas `iterations` counts updates."""
    return optimizer._iterations


def get_learning_rate_source(optimizer: keras.Optimizer) -> keras.Variable | Callable[..., object]:
    """Returns the variable, schedule or callable from which `learning_rate` is computed."""
    return optimizer._learning_rate


def bind_learning_rate(optimizer: keras.Optimizer, variable: tf.Variable) -> None:
    """Replaces the storage of the optimizer's learning rate with the user's `variable`."""
    release_learning_rate(optimizer._learning_rate)
    _replace_storage(optimizer._learning_rate, variable)
    optimizer._learning_rate.is_user_variable = True


def _replace_storage(rate: keras.Variable, variable: tf.Variable) -> None:
    rate._value, rate._dtype = variable, variable.dtype.base_dtype.name


def is_own_learning_rate(source: object) -> bool:
    """Returns whether `source` is the variable that Keras created for a number."""
    return isinstance(source, keras.Variable) and not hasattr(source, "is_user_variable")


def release_learning_rate(source: object) -> None:
    """Keeps a `Saver` from storing Keras's variable for a learning rate that was replaced."""
    if is_own_learning_rate(source) and is_building_session_graph():
        remove_from_global_variables(unwrap_variable(source))


def promote_learning_rate(optimizer: keras.Optimizer, value: float) -> None:
    """Stores `value` in float32, if Keras has rounded it to a half-precision `floatx`."""
    if optimizer._learning_rate.dtype in ("float16", "bfloat16"):
        with keras.name_scope(optimizer.name, caller=optimizer):
            variable = keras.Variable(
                value,
                name="learning_rate",
                dtype="float32",
                trainable=False,
                aggregation="only_first_replica",
            )
        release_learning_rate(optimizer._learning_rate)
        _replace_storage(optimizer._learning_rate, variable.value)


def untrack_learning_rate(optimizer: keras.Optimizer) -> None:
    """Omits from checkpoints the variable that an assigned schedule or callable has replaced.

    Keras removes it from a tracked list, which TensorFlow then refuses to save.
    """
    variables = tf.__internal__.tracking.wrap(list(optimizer._variables))
    is_variable, _ = optimizer._tracker.config["variables"]
    optimizer._tracker.config["variables"] = is_variable, variables
    vars(optimizer)["_variables"] = variables
    optimizer._track_trackable(variables, "_variables", overwrite=True)
    optimizer._delete_tracking("_learning_rate")


def get_trainable_variables(optimizer: keras.Optimizer) -> list[Variable]:
    """Returns the variables that `optimizer` was built on."""
    return list(optimizer._trainable_variables)


def get_moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    return list(optimizer._model_variables_moving_average)


def filter_empty_gradients[G](
    optimizer: keras.Optimizer, gradients: Sequence[G | None], variables: Sequence[Variable]
) -> tuple[list[G], list[Variable]]:
    """Drops `None` gradients with Keras's warning, or raises Keras's error if all are `None`."""
    return optimizer._filter_empty_gradients(gradients, variables)


def get_decay_exclusions(optimizer: keras.Optimizer) -> tuple[list[Hashable], str | None]:
    """Returns the variable keys and the pattern that a stock optimizer excludes from decay."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return list(getattr(optimizer, "_exclude_from_weight_decay", ())), pattern and pattern.pattern


def set_decay_exclusion_keys(optimizer: keras.Optimizer, keys: Sequence[Hashable]) -> None:
    """Sets the variable keys that a stock optimizer excludes from weight decay."""
    optimizer._exclude_from_weight_decay = set(keys)


@no_automatic_dependency_tracking
def mark_built(wrapper: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """Does the bookkeeping of Keras's `build` without creating averages or accumulators."""
    wrapper._trainable_variables = list(variables)
    wrapper._trainable_variables_indices = {
        get_variable_key(variable): index for index, variable in enumerate(variables)
    }
    wrapper.built = True


@no_automatic_dependency_tracking
def build_untracked(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """Builds `optimizer` with attribute tracking off, as Keras's wrappers do.

    The only effect is that Nadam's momentum product is not listed in `optimizer.variables`.
    """
    optimizer.build(variables)


def is_tracked(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Returns whether `variable` is in Keras's own list of the optimizer's variables."""
    return any(variable is tracked for tracked in optimizer._variables)


def get_momentum_product(optimizer: keras.Optimizer) -> keras.Variable | None:
    """Returns the scalar state of a built Nadam, or `None` for any other optimizer."""
    return getattr(optimizer, "_u_product", None)


def promote_momentum_product(nadam: keras.optimizers.Nadam) -> keras.Variable:
    """Returns the momentum product, as a float32 or float64 variable with a fixed path.

    Keras gives it the dtype of the first weight and an automatic name. It is modified in place,
    because a checkpoint cannot save a list from which a variable was removed.
    """
    product = nadam._u_product
    product._path = product.path.removesuffix(product.name) + "momentum_product"
    product._name = "momentum_product"
    if product.dtype not in ("float32", "float64"):
        product._dtype = "float64" if product.dtype == "complex128" else "float32"
        product._initialize(1.0)
    return product
