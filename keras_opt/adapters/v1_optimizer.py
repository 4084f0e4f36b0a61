"""A fused optimizer as a `tf.compat.v1.train.Optimizer`."""

from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from keras_opt._compat import sessions
from keras_opt._compat.distribute import (
    get_strategy_scope,
    get_writable_variable,
    is_updating_replica,
)
from keras_opt._compat.optimizer_attributes import (
    get_call_counter,
    get_learning_rate_source,
    get_trainable_variables,
    is_own_learning_rate,
)
from keras_opt._compat.saving import get_own_variables
from keras_opt._compat.variables import Variable, get_variable_path, unwrap_variable
from keras_opt._compat.wrappers import unwrap_loss_scale
from keras_opt._config.foreign_sources import GraphScalar
from keras_opt._state.saved_state import get_role
from keras_opt._state.serialization import MASTER_ROLES
from keras_opt._step.inputs import RawGradient
from keras_opt._step.reduction import sum_across_replicas
from keras_opt.adapters import _gradients
from keras_opt.adapters._gradients import GradientPairs

_v1 = tf.compat.v1


def _create_op(function: Callable[[], None], name: str) -> tf.Operation | None:
    """Returns an op that runs the reads and writes of `function` in order. It runs them if eager.

    A session's graph has no automatic control dependencies, but the body of a `tf.function` does.
    """
    if tf.executing_eagerly():
        function()
        return None

    @tf.function(autograph=False)
    def run_in_order() -> tf.Tensor:
        with sessions.use_integer_dimensions():
            function()
        return tf.constant(True)

    return tf.group(run_in_order(), name=name)


def _advance_global_step(global_step: tf.Variable, name: str) -> tf.Operation | None:
    update = []
    if is_updating_replica(global_step):
        target = get_writable_variable(global_step)
        with tf.device(target.device):
            update.append(target.assign_add(1, read_value=False))
    return None if tf.executing_eagerly() else tf.group(update, name=name)


class V1Optimizer(tf.compat.v1.train.Optimizer):
    """The result of `keras_opt.as_v1_optimizer`.

    Attributes:
        fused_optimizer: The optimizer whose step this runs.
    """

    def __init__(self, optimizer: keras.Optimizer) -> None:
        _gradients.validate_optimizer(optimizer)
        self.fused_optimizer, self._inner = optimizer, unwrap_loss_scale(optimizer)
        super().__init__(use_locking=True, name=type(self._inner).__name__)
        self._track_trackable(optimizer, "fused_optimizer")
        self._validate_graph()
        # The name scope of the state, in a session's graph. Keras's own names depend on how many
        # optimizers the process has constructed, so a `Saver` could not find them in another.
        self._scope: str | None = None
        if sessions.is_building_session_graph() and not self._inner.built:
            with tf.init_scope(), _v1.name_scope(None):
                self._scope = _v1.get_default_graph().unique_name(f"keras_opt/{self.get_name()}")
            self._make_learning_rate_constant()
            with get_strategy_scope(optimizer):
                for variable in self._list_keras_variables():
                    sessions.move_to_name_scope(variable, self._scope)

    def _validate_graph(self) -> None:
        if not sessions.is_in_current_graph(unwrap_variable(get_call_counter(self._inner))):
            raise ValueError(
                f"Optimizer '{self._inner.name}' was constructed outside the current graph. "
                "Construct it in the `with graph.as_default():` block of the graph that it trains."
            )

    def _make_learning_rate_constant(self) -> None:
        """Keeps a restored checkpoint from overriding the number that the program passed."""
        source = get_learning_rate_source(self._inner)
        if is_own_learning_rate(source):
            rate = tf.get_static_value(unwrap_variable(source).initial_value)
            self._inner.learning_rate = GraphScalar(float(rate))

    # The step.

    def compute_gradients(
        self, loss: tf.Tensor | Callable[[], tf.Tensor], *args: object, **kwargs: object
    ) -> list[tuple[RawGradient | None, tf.Variable]]:
        """As in TensorFlow. A loss scale applies only during the backward pass."""
        optimizer = self.fused_optimizer
        if callable(loss):
            pairs = super().compute_gradients(
                lambda: _gradients.scale_loss(optimizer, loss()), *args, **kwargs
            )
        else:
            scaled_loss = _gradients.scale_loss(optimizer, loss)
            pairs = super().compute_gradients(scaled_loss, *args, **kwargs)
        gradients = _gradients.unscale_gradients(optimizer, [gradient for gradient, _ in pairs])
        return list(zip(gradients, [variable for _, variable in pairs], strict=True))

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: GradientPairs,
        global_step: tf.Variable | None = None,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
    ) -> tf.Operation | None:
        """Returns an op that runs one step, and then adds 1 to `global_step`, even after a skip."""
        self._validate_graph()
        pairs = list(grads_and_vars)
        gradients = [gradient for gradient, _ in pairs if gradient is not None]
        variables = [variable for gradient, variable in pairs if gradient is not None]
        if not gradients:
            paths = [get_variable_path(variable) for _, variable in pairs]
            raise ValueError(f"No gradients provided for any variable: {paths}.")
        self.build(variables)
        if not skip_gradients_aggregation:
            # A strategy cannot synchronize its replicas inside a nested `tf.function`.
            gradients = sum_across_replicas(gradients)

        def run_step() -> None:
            _gradients.apply_unscaled_gradients(
                self.fused_optimizer, gradients, variables, is_reduced=True
            )

        name = name or self.get_name()
        train_op = _create_op(run_step, name if global_step is None else f"{name}_update")
        if global_step is not None:
            with tf.control_dependencies([] if train_op is None else [train_op]):
                train_op = _advance_global_step(global_step, name)
        if train_op is not None:
            _v1.add_to_collection(_v1.GraphKeys.TRAIN_OP, train_op)
        return train_op

    def finalize_variable_values(
        self, var_list: Sequence[Variable] | None = None
    ) -> tf.Operation | None:
        """Returns an op that does what the end of `fit` does: it assigns the averaged weights."""
        optimizer = self.fused_optimizer
        variables = get_trainable_variables(self._inner) if var_list is None else var_list
        return _create_op(lambda: optimizer.finalize_variable_values(variables), "finalize")

    # State.

    @sessions.use_integer_dimensions()
    def build(self, var_list: Sequence[Variable]) -> None:
        """Creates the state. Call it first if several train ops update different variables."""
        if self._scope is None or self._inner.built:
            _gradients.build_optimizer(self.fused_optimizer, list(var_list))
            return
        with tf.init_scope(), sessions.use_name_scope(self._scope):
            _gradients.build_optimizer(self.fused_optimizer, list(var_list))
        for weight, role, variable in self._iterate_state():
            if weight is not None:
                sessions.set_saved_name(variable, f"{self._scope}/{role}", weight)

    def _list_keras_variables(self) -> list[keras.Variable]:
        """Returns the variables that Keras lists, other than the learning rate."""
        rate, wrapper = get_learning_rate_source(self._inner), self.fused_optimizer
        variables = [x for x in get_own_variables(self._inner) if x is not rate]
        return variables if wrapper is self._inner else [*variables, *get_own_variables(wrapper)]

    def _iterate_state(self) -> Iterator[tuple[tf.Variable | None, str, tf.Variable]]:
        """Yields each variable of the state, after its weight if it has one, and its role."""
        state, weights = self._inner.fused_state, get_trainable_variables(self._inner)
        for variable in self._list_keras_variables():
            index, role = get_role(variable)
            weight = None if index is None else unwrap_variable(weights[index])
            yield weight, role, unwrap_variable(variable)
        for role, variable in (state.get_statistics() | state.scalars).items():
            yield None, role, variable
        for item in state.store.weights:
            for role in MASTER_ROLES:
                if (master := getattr(item, role)) is not None:
                    yield unwrap_variable(item.variable), role, master

    def variables(self) -> list[tf.Variable]:
        """Returns every variable that the step needs to be initialized, other than the weights."""
        has_average = self._inner.fused_state.statistics.has_average
        variables = [*(x for _, _, x in self._iterate_state()), has_average]
        return list({id(variable): variable for variable in variables}.values())

    def get_slot_names(self) -> list[str]:
        return sorted({role for weight, role, _ in self._iterate_state() if weight is not None})

    def get_slot(self, var: Variable, name: str) -> tf.Variable | None:
        slots = {
            role: x for weight, role, x in self._iterate_state() if weight is unwrap_variable(var)
        }
        return slots.get(name)
