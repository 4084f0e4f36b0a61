"""Converts between a stock optimizer and its fused equivalent."""

import inspect
import warnings
from collections.abc import Hashable, Mapping
from typing import Self, cast

import keras
import tensorflow as tf

from keras_opt._compat import optimizer_attributes
from keras_opt._compat.adafactor import has_unlisted_placeholders
from keras_opt._compat.distribute import get_strategy_scope
from keras_opt._compat.multi_optimizer import Selector, get_member, get_selector
from keras_opt._compat.optimizer_attributes import get_momentum_product, get_trainable_variables
from keras_opt._compat.variables import Variable, get_variable_key
from keras_opt._compat.wrappers import get_member_optimizers, has_pending_members
from keras_opt._config.weight_options import WeightOverride
from keras_opt._config.weight_selector import WeightSelector
from keras_opt._state import transfer
from keras_opt._state.variable_values import (
    assign_values,
    describe_variable,
    select_stock_variables,
)
from keras_opt._wrapper_hook import MultiOptimizer
from keras_opt.loss_scale import LossScaleOptimizer
from keras_opt.optimizers.adadelta import Adadelta
from keras_opt.optimizers.adafactor import Adafactor
from keras_opt.optimizers.adagrad import Adagrad
from keras_opt.optimizers.adam import Adam
from keras_opt.optimizers.adamax import Adamax
from keras_opt.optimizers.adamw import AdamW
from keras_opt.optimizers.base import FusedOptimizer
from keras_opt.optimizers.ftrl import Ftrl
from keras_opt.optimizers.lamb import Lamb
from keras_opt.optimizers.lion import Lion
from keras_opt.optimizers.muon import Muon
from keras_opt.optimizers.nadam import Nadam
from keras_opt.optimizers.rmsprop import RMSprop
from keras_opt.optimizers.schedule_free_adamw import ScheduleFreeAdamW
from keras_opt.optimizers.sgd import SGD

_STOCK_CLASSES: dict[type[FusedOptimizer], type[keras.Optimizer]] = {
    cls: getattr(keras.optimizers, cls.__name__)
    for cls in (
        Adadelta,
        Adafactor,
        Adagrad,
        Adam,
        Adamax,
        AdamW,
        Ftrl,
        Lamb,
        Lion,
        Muon,
        Nadam,
        RMSprop,
        ScheduleFreeAdamW,
        SGD,
    )
}
_FUSED_CLASSES = {stock: fused for fused, stock in _STOCK_CLASSES.items()}
_STOCK_WRAPPER = keras.optimizers.LossScaleOptimizer
# These change only how values are stored.
_STORAGE_ARGUMENTS = frozenset({"master_weight_bits", "state_dtype"})
_MULTI_OPTIMIZERS = keras.optimizers.MultiOptimizer, MultiOptimizer
_OPTIMIZER_MAP = keras.optimizers.OptimizerMap


def fuse(
    optimizer: keras.Optimizer | str | dict[str, object], **arguments: object
) -> keras.Optimizer:
    """Returns the fused equivalent of an optimizer, with its arguments, exclusions and state.

    Args:
        optimizer: A stock or fused optimizer, a loss-scale wrapper, a `MultiOptimizer`, or a name
            such as `"adam"`. Without `arguments`, a fused optimizer is returned unchanged.
        **arguments: Arguments of the fused class that replace those of `optimizer`, such as
            `state_dtype`. They apply to each member of a `MultiOptimizer`. `min_scale` applies to
            a wrapper.
    """
    source = keras.optimizers.get(optimizer) if isinstance(optimizer, str | dict) else optimizer
    is_fused_wrapper = isinstance(source, LossScaleOptimizer) and _is_fused(source.inner_optimizer)
    if not arguments and (is_fused_wrapper or _is_fused(source)):
        return source
    if type(source) in (LossScaleOptimizer, _STOCK_WRAPPER):
        own_arguments = (
            {"min_scale": source.min_scale} if type(source) is LossScaleOptimizer else {}
        )
        own_arguments |= {name: arguments.pop(name) for name in arguments.keys() & {"min_scale"}}
        inner = fuse(source.inner_optimizer, **arguments)
        with get_strategy_scope(source):
            return _convert_wrapper(source, LossScaleOptimizer, inner, **own_arguments)
    if type(source) in _MULTI_OPTIMIZERS:
        return _convert_multi_optimizer(source, MemberSelector(get_selector(source), arguments))
    return _fuse_single(source, arguments)


def unfuse(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the stock equivalent of a fused optimizer, with its arguments, exclusions and state.

    It raises for an argument that changes the update and that Keras lacks. It drops `lazy` and
    `skip_nonfinite` with a warning, and converts state to the dtype of its weight.
    """
    if type(optimizer) in (LossScaleOptimizer, _STOCK_WRAPPER):
        with get_strategy_scope(optimizer):
            return _convert_wrapper(optimizer, _STOCK_WRAPPER, unfuse(optimizer.inner_optimizer))
    if type(optimizer) in _MULTI_OPTIMIZERS:
        return _convert_multi_optimizer(optimizer, MemberSelector(get_selector(optimizer), None))
    if type(optimizer) in _FUSED_CLASSES:
        return optimizer
    if type(optimizer) not in _STOCK_CLASSES:
        raise _create_unsupported_class_error(optimizer, "stock")
    arguments = _get_stock_arguments(optimizer)
    features = _find_extra_features(optimizer, arguments)
    if unsupported := features - {"lazy", "skip_nonfinite", *_STORAGE_ARGUMENTS}:
        equivalents = optimizer.SPEC.stock_equivalent_arguments.items()
        raise ValueError(
            f"`optimizer` uses {sorted(unsupported)}, which stock Keras does not have."
            + "".join(
                f" Its equivalent is `{k}={v!r}`." for k, v in equivalents if k in unsupported
            )
        )
    if dropped := features - _STORAGE_ARGUMENTS:
        warnings.warn(
            f"Stock Keras has no {sorted(dropped)}, so the converted optimizer omits them.",
            stacklevel=2,
        )
    with get_strategy_scope(optimizer):
        converted = _STOCK_CLASSES[type(optimizer)](**arguments)
        _copy_exclusions_to_stock(optimizer, converted)
        _copy_state(optimizer, converted)
    return converted


def _is_fused(optimizer: keras.Optimizer) -> bool:
    """Returns whether every member of `optimizer` is fused, and `build` can add no other."""
    if has_pending_members(optimizer) and type(get_selector(optimizer)) is not _OPTIMIZER_MAP:
        return False
    return all(isinstance(member, FusedOptimizer) for member in get_member_optimizers(optimizer))


def _fuse_single(
    source: keras.Optimizer, arguments: Mapping[str, object], is_member: bool = False
) -> FusedOptimizer:
    """Converts an optimizer that wraps no other. `is_member` is for one in a `MultiOptimizer`."""
    is_stock = type(source) in _FUSED_CLASSES
    if not is_stock and type(source) not in _STOCK_CLASSES:
        raise _create_unsupported_class_error(source, "fused")
    inherited = _get_stock_arguments(source)
    if is_stock:
        inherited |= _FUSED_CLASSES[type(source)].SPEC.stock_equivalent_arguments
    if is_stock and (names := arguments.keys() & inherited.keys()):
        # Stock state is copied by index, so an argument that may add or remove state comes second.
        converted = _fuse_single(source, {x: arguments[x] for x in arguments.keys() - names})
        return _fuse_single(converted, {x: arguments[x] for x in names}, is_member)
    if not is_stock:
        inherited |= {name: getattr(source, name) for name in source.SPEC.extra_arguments}
    with get_strategy_scope(source):
        converted = _FUSED_CLASSES.get(type(source), type(source))(**{**inherited, **arguments})
        state = converted.fused_state
        state.layout.is_member = is_member
        if is_stock:
            keys, pattern = optimizer_attributes.get_decay_exclusions(source)
            if keys or pattern:
                selector = WeightSelector(patterns=[pattern] if pattern else [], keys=keys)
                state.options.add_override(WeightOverride(selector))
            _copy_state(source, converted)
        else:
            transfer.copy_options(source.fused_state, state)
            _build_like(source, converted)
            omitted_roles = arguments.keys() & {"learning_rate"}
            transfer.copy_variables(source.fused_state, state, converted.name, omitted_roles)
    return converted


@keras.saving.register_keras_serializable("keras_opt")
class MemberSelector:
    """The `optimizer_map` of a converted `MultiOptimizer`, which converts each member once.

    Args:
        selector: The `optimizer_map` of the original.
        arguments: The arguments for `fuse`, or `None` to call `unfuse`.
    """

    def __init__(self, selector: Selector, arguments: Mapping[str, object] | None) -> None:
        self.selector, self._arguments = selector, arguments
        # The members for the variables of a built original. `selector` may create new ones.
        self.members_by_key: dict[Hashable, keras.Optimizer] = {}
        # Holds each original too, so that no other object takes its `id`.
        self._conversions: dict[int, tuple[keras.Optimizer, keras.Optimizer]] = {}

    def convert_member(self, member: keras.Optimizer) -> keras.Optimizer:
        if id(member) not in self._conversions:
            if self._arguments is None:
                converted = unfuse(member)
            elif isinstance(member, FusedOptimizer) and not self._arguments:
                converted = member
            else:
                converted = _fuse_single(member, self._arguments, is_member=True)
            self._conversions[id(member)] = member, converted
        return self._conversions[id(member)][1]

    def release_originals(self) -> None:
        """Frees the state of the originals, once `members_by_key` covers every variable."""
        self._conversions.clear()

    def __call__(self, variable: Variable) -> keras.Optimizer:
        if (member := self.members_by_key.get(get_variable_key(variable))) is not None:
            return member
        # `fit` builds its optimizer while it traces, and a conversion reads variables.
        with tf.init_scope():
            return self.convert_member(self.selector(variable))

    def get_config(self) -> dict[str, object]:
        config = {"selector": self.selector, "arguments": self._arguments}
        return keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: dict[str, object]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


def _convert_multi_optimizer(
    source: keras.optimizers.MultiOptimizer, selector: MemberSelector
) -> keras.optimizers.MultiOptimizer:
    """Returns a `MultiOptimizer` with the converted members and the step count of `source`."""
    optimizer_map: Selector = selector
    if type(selector.selector) is _OPTIMIZER_MAP:
        original = cast(keras.optimizers.OptimizerMap, selector.selector)
        optimizer_map = keras.optimizers.OptimizerMap(
            selector.convert_member(original.default_optimizer),
            {pattern: selector.convert_member(original[pattern]) for pattern in original},
        )
    with get_strategy_scope(source):
        converted = keras.optimizers.MultiOptimizer(
            optimizer_map, source.loss_scale_factor, source.name
        )
        if source.built:
            variables = get_trainable_variables(source)
            selector.members_by_key = {
                get_variable_key(x): selector.convert_member(get_member(source, x))
                for x in variables
            }
            selector.release_originals()
            converted.build(variables)
        assign_values([converted.iterations], [describe_variable(source.iterations)])
    return converted


def _create_unsupported_class_error(optimizer: object, target: str) -> ValueError:
    cls = type(optimizer)
    return ValueError(
        f"`optimizer` has no {target} equivalent: it is a {cls.__module__}.{cls.__qualname__}. "
        "Only these exact classes can be converted, because a subclass's own code would be lost: "
        f"{', '.join(sorted(cls.__name__ for cls in _STOCK_CLASSES))}, LossScaleOptimizer and "
        "MultiOptimizer."
    )


def _get_stock_arguments(optimizer: keras.Optimizer) -> dict[str, object]:
    """Returns the stock constructor's arguments. Unlike `get_config`, it serializes nothing."""
    stock_class = _STOCK_CLASSES.get(type(optimizer), type(optimizer))
    arguments = {
        name: getattr(optimizer, name)
        for name, parameter in inspect.signature(stock_class).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD and name != "learning_rate"
    }
    rate = optimizer_attributes.get_learning_rate_source(optimizer)
    return arguments | {"learning_rate": rate if callable(rate) else float(rate.numpy())}


def _find_extra_features(optimizer: FusedOptimizer, arguments: Mapping[str, object]) -> set[str]:
    """Returns the names of the features that `optimizer` uses and stock Keras lacks."""
    spec = optimizer.SPEC
    features = {
        name
        for name, default in {**spec.extra_arguments, **spec.stock_equivalent_arguments}.items()
        if getattr(optimizer, name) != default
    }
    features |= {
        # Keras has `weight_decay` too, but not for each weight.
        "set_weight_options" if name == "weight_decay" else name
        for override in optimizer.fused_state.options.overrides
        for name in override.options or ()
    }
    return features | {f"{x} as a schedule" for x in spec.hyperparameters if callable(arguments[x])}


def _copy_exclusions_to_stock(source: FusedOptimizer, target: keras.Optimizer) -> None:
    if source.built:
        weights = source.fused_state.store.weights
        target.exclude_from_weight_decay([w.variable for w in weights if w.is_excluded_from_decay])
        return
    for selector in (x.selector for x in source.fused_state.options.overrides if x.is_exclusion):
        if not selector.keys and (selector.paths or (selector.indices and not selector.patterns)):
            raise ValueError("Build `optimizer` first: its exclusions come from a config.")
        target.exclude_from_weight_decay(var_names=selector.patterns)
        optimizer_attributes.set_decay_exclusion_keys(target, selector.keys)


def _build_like(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Builds `target` if `source` is built, with or without the scalars that wrappers omit."""
    product = get_momentum_product(source)
    if product is not None and not optimizer_attributes.is_tracked(source, product):
        optimizer_attributes.build_untracked(target, get_trainable_variables(source))
        assign_values([get_momentum_product(target)], [product.numpy()])
    elif has_unlisted_placeholders(source):
        optimizer_attributes.build_untracked(target, get_trainable_variables(source))
    elif source.built:
        target.build(get_trainable_variables(source))


def _copy_state(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Builds `target` if `source` is built, and assigns it the variables of `source`."""
    _build_like(source, target)
    values = [describe_variable(variable) for variable in select_stock_variables(source.variables)]
    assign_values(select_stock_variables(target.variables), values)


def _convert_wrapper(
    wrapper: keras.optimizers.LossScaleOptimizer,
    wrapper_class: type[keras.optimizers.LossScaleOptimizer],
    inner: keras.Optimizer,
    **arguments: object,
) -> keras.optimizers.LossScaleOptimizer:
    """Returns a `wrapper_class` around `inner`, with the arguments and the scale of `wrapper`."""
    converted = wrapper_class(
        inner, wrapper.initial_scale, wrapper.dynamic_growth_steps, wrapper.name, **arguments
    )
    if wrapper.built:
        converted.build(get_trainable_variables(wrapper))
        for name in "step_counter", "dynamic_scale":
            assign_values([getattr(converted, name)], [describe_variable(getattr(wrapper, name))])
    return converted
