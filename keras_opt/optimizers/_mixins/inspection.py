"""The `summary` and `reset_state` methods of a fused optimizer and of its loss-scale wrapper."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from keras_opt._compat.optimizer_attributes import get_call_counter, get_learning_rate_source
from keras_opt._compat.wrappers import get_member_optimizers
from keras_opt._state import reset, serialization
from keras_opt._state.slot_store import Initializer
from keras_opt._state.summary import format_summary
from keras_opt.optimizers._mixins.averaging import AveragingMixin
from keras_opt.optimizers._mixins.configuration import validate_built

type PrintFunction = Callable[[str], object] | None


def _print_text(text: str, print_fn: PrintFunction) -> None:
    if print_fn is not None and not callable(print_fn):
        raise TypeError(f"`print_fn` must be a callable or None. Received: {print_fn=}")
    (print_fn or print)(text)


class InspectionMixin(AveragingMixin):
    """Describes and resets the state."""

    def add_variable(
        self,
        shape: Sequence[int],
        initializer: Initializer = "zeros",
        *args: object,
        **kwargs: object,
    ) -> keras.Variable:
        """As in Keras, and records `initializer` for `reset_state`."""
        variable = super().add_variable(shape, initializer, *args, **kwargs)
        setattr(variable, reset.INITIALIZER_ATTRIBUTE, keras.initializers.get(initializer))
        return variable

    @tf.autograph.experimental.do_not_convert
    def summary(self, print_fn: PrintFunction = None) -> None:
        """Prints each weight with its rule, decay, options and state, and then the total memory.

        Args:
            print_fn: Receives the whole text, as in `model.summary`. The default is `print`.
        """
        validate_built(self, "summary")
        _print_text(format_summary(self.fused_state.layout, self.name), print_fn)

    @tf.autograph.experimental.do_not_convert
    def reset_state(self) -> None:
        """Returns the state to its values after `build`. Traced steps remain valid.

        This covers the slots, masters, averages, accumulators and counters. The weights, the
        learning rate and the other hyperparameters keep their values.
        """
        hyperparameters = [get_learning_rate_source(self)]
        reset.reset_variables(self.fused_state, get_call_counter(self), hyperparameters)
        self.training_weights.discard_values()


class WrapperInspectionMixin(keras.optimizers.LossScaleOptimizer):
    """Forwards to the fused inner optimizer, or to each member of a `MultiOptimizer`."""

    def _get_fused_members(self, method: str) -> list[InspectionMixin]:
        members = get_member_optimizers(self.inner_optimizer)
        if not all(isinstance(member, InspectionMixin) for member in members):
            raise TypeError(
                f"`{method}` needs a fused `inner_optimizer`. Convert it with `keras_opt.fuse`."
            )
        return members

    @tf.autograph.experimental.do_not_convert
    def summary(self, print_fn: PrintFunction = None) -> None:
        """Prints the inner optimizer's summary and the loss scale."""
        members = self._get_fused_members("summary")
        validate_built(self.inner_optimizer, "summary")
        tables = [format_summary(x.fused_state.layout, x.name) for x in members if x.built]
        with tf.init_scope():
            scale = f" ({self.dynamic_scale.numpy():g})" if tf.executing_eagerly() else ""
        _print_text("\n\n".join(tables) + f"\nLoss scale: dynamic{scale}", print_fn)

    @tf.autograph.experimental.do_not_convert
    def reset_state(self) -> None:
        """Resets the inner optimizer, and returns the loss scale to `initial_scale`."""
        for member in self._get_fused_members("reset_state"):
            member.reset_state()
        for counter in self.step_counter, get_call_counter(self.inner_optimizer):
            reset.initialize_variable(counter)
        scale = keras.initializers.Constant(self.initial_scale)
        reset.initialize_variable(self.dynamic_scale, scale)
        if (state := vars(self).get(serialization.FUSED_STATE_KEY)) is not None:
            reset.reset_statistics(state)
            state.skip_reporter.reset_baseline()
