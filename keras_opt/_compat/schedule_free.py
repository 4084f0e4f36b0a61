"""What schedule-free AdamW replaces in Keras: the stock `build`, and the start of training."""

import functools
from collections.abc import Callable, Sequence

import keras

from keras_opt._compat.variables import Variable


class ScheduleFreeBase(keras.optimizers.ScheduleFreeAdamW):
    """Keras's class, without the copy of each weight that its `build` assigns to `momentum`.

    That assignment fails for a half-precision weight, and for one that is not initialized yet.
    """

    def build(self, var_list: Sequence[Variable]) -> None:
        super(keras.optimizers.ScheduleFreeAdamW, self).build(var_list)
        self._momentums, self._velocities = self.add_optimizer_variables(
            var_list, ["momentum", "velocity"]
        )


def install_training_hook(callback: Callable[[keras.Model], None]) -> None:
    """Makes `fit` and `train_on_batch` call `callback(model)` before their first forward pass.

    Keras calls no method of an optimizer at that point. A later call replaces the earlier hook.
    """
    method = keras.Model.make_train_function
    stock_method = getattr(method, "stock_method", method)

    @functools.wraps(stock_method)
    def make_train_function(model: keras.Model, *args: object, **kwargs: object) -> object:
        callback(model)
        return stock_method(model, *args, **kwargs)

    vars(make_train_function)["stock_method"] = stock_method
    keras.Model.make_train_function = make_train_function
