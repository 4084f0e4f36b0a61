"""Rebuilds a `MultiOptimizer` around other members."""

from collections.abc import Callable

import keras

from keras_opt._compat.variables import Variable, get_variable_key

type Selector = Callable[[Variable], keras.Optimizer]


def get_selector(optimizer: keras.optimizers.MultiOptimizer) -> Selector:
    """Returns the `optimizer_map` argument, which is an `OptimizerMap` or another callable."""
    return optimizer._optimizer_map


def get_member(optimizer: keras.optimizers.MultiOptimizer, variable: Variable) -> keras.Optimizer:
    """Returns the member of the built `optimizer` that updates `variable`."""
    return optimizer.optimizers[optimizer._var_to_optimizer_idx[get_variable_key(variable)]]
