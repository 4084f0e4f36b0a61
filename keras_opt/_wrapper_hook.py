"""The change that importing keras-opt makes to Keras: a hook on `LossScaleOptimizer.__init__`.

Keras's wrapper ignores settings, decides from one replica's gradients, and lets its scale reach 0.
So around a fused optimizer, the hook constructs `keras_opt.LossScaleOptimizer` instead. Around any
other optimizer, Keras's constructor runs unchanged.
"""

import functools
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_opt._compat import wrappers
from keras_opt._compat.distribute import get_strategy_scope
from keras_opt._compat.variables import Variable
from keras_opt.loss_scale import LossScaleOptimizer, contains_fused_optimizer
from keras_opt.optimizers._mixins import automatic_wrapper
from tf_ops.step import TensorLike

_STOCK_WRAPPER = keras.optimizers.LossScaleOptimizer
# The arguments, other than the optimizer, with which `compile` constructs the wrapper.
_COMPILE_ARGUMENTS = {"name": "loss_scale_optimizer"}


@keras.saving.register_keras_serializable("keras_opt")
class MultiOptimizer(automatic_wrapper.AutomaticWrapperMixin, keras.optimizers.MultiOptimizer):
    """The class of a `MultiOptimizer` that `compile` wrapped, which saves that wrapper."""

    def scale_loss(self, loss: TensorLike) -> TensorLike:
        automatic_wrapper.unregister_wrapper(self)
        return super().scale_loss(loss)


def install_wrapper_hook() -> None:
    """Replaces the constructor of Keras's wrapper. A later call replaces the earlier hook."""
    constructor = vars(_STOCK_WRAPPER)["__init__"]
    stock_constructor = getattr(constructor, "stock_constructor", constructor)

    @functools.wraps(stock_constructor)
    def construct(
        self: keras.Optimizer, inner_optimizer: keras.Optimizer, *args: object, **kwargs: object
    ) -> None:
        is_stock = not isinstance(self, LossScaleOptimizer)
        is_automatic = not args and kwargs == _COMPILE_ARGUMENTS
        if not (is_stock and contains_fused_optimizer(inner_optimizer)):
            stock_constructor(self, inner_optimizer, *args, **kwargs)
            if is_stock and wrappers.has_pending_members(inner_optimizer):
                vars(self)["build"] = functools.partial(_build_and_convert, self, is_automatic)
        elif is_automatic and automatic_wrapper.is_loading_without_wrapper(inner_optimizer):
            wrappers.make_alias(self, inner_optimizer)
        else:
            _convert_wrapper(self, is_automatic, inner_optimizer, *args, **kwargs)

    vars(construct)["stock_constructor"] = stock_constructor
    _STOCK_WRAPPER.__init__ = construct


def _convert_wrapper(
    wrapper: keras.Optimizer,
    is_automatic: bool,
    inner: keras.Optimizer,
    /,
    *args: object,
    **kwargs: object,
) -> None:
    """Turns `wrapper`, an instance of Keras's class, into `LossScaleOptimizer(inner, ...)`."""
    if type(wrapper) is not _STOCK_WRAPPER:
        raise TypeError(
            f"`{type(wrapper).__name__}` subclasses `keras.optimizers.LossScaleOptimizer`, which "
            "cannot wrap a keras_opt optimizer: its scale can reach 0, and it hangs when workers "
            "disagree about an overflow. Subclass `keras_opt.LossScaleOptimizer` instead, which "
            "calls the same overridden methods."
        )
    wrappers.reconstruct(wrapper, LossScaleOptimizer, inner, *args, **kwargs)
    if is_automatic:
        if type(inner) is keras.optimizers.MultiOptimizer:
            wrappers.set_class(inner, MultiOptimizer)
        automatic_wrapper.register_wrapper(inner, wrapper.get_scale_config)


@tf.autograph.experimental.do_not_convert
def _build_and_convert(
    wrapper: keras.Optimizer, is_automatic: bool, var_list: Iterable[Variable]
) -> None:
    """Builds Keras's wrapper, and converts it if its `MultiOptimizer` selected a fused member."""
    type(wrapper).build(wrapper, var_list)
    inner = wrapper.inner_optimizer
    if not contains_fused_optimizer(inner):
        vars(wrapper).pop("build", None)
        return
    arguments = wrapper.initial_scale, wrapper.dynamic_growth_steps, wrapper.name
    scale, step_counter = wrapper.dynamic_scale, wrapper.step_counter
    with tf.init_scope(), get_strategy_scope(wrapper):
        _convert_wrapper(wrapper, is_automatic, inner, *arguments)
        wrapper.build(var_list)
        # A deferred restore from a checkpoint has assigned the variables that Keras created.
        wrapper.dynamic_scale.assign(scale)
        wrapper.step_counter.assign(step_counter)
