"""Creates the variables of each weight, and provides them to the kernels."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import keras
import tensorflow as tf

from keras_opt._compat.hooks import StepHooks
from keras_opt._compat.variables import (
    Variable,
    get_replica_variable,
    get_variable_key,
    get_variable_path,
    initialize_locally,
    unwrap_variable,
)
from keras_opt._compat.view_variables import wrap_view
from keras_opt._config.weight_options import ResolvedOptions
from keras_opt._state.flat_buffers import MAX_VIEW_ELEMENTS, FlatBuffers
from keras_opt._state.master_weights import MASTER_DTYPES, CorrectionFormat, needs_master_weight
from keras_opt._state.slot_formats import (
    Int8Format,
    SlotOrigin,
    get_compute_dtype_name,
    select_slot_dtype,
    validate_state_dtype,
)
from keras_opt._state.weight_state import WeightState
from tf_ops import diagnostics, step

type Initializer = str | Callable[..., tf.Tensor]
# Has the signature of `keras.Optimizer.add_variable`, which lists its result in `variables`.
type VariableFactory = Callable[..., keras.Variable]

# The key of Nadam's state in `SlotStore.scalars`.
MOMENTUM_PRODUCT = "momentum_product"


def _get_operand(variable: Variable | None) -> tf.Variable | None:
    return None if variable is None else get_replica_variable(variable)


def _get_unsupported_reason(variable: Variable) -> str | None:
    reference = unwrap_variable(variable)
    if reference.dtype.is_complex:
        return f"'{get_variable_path(variable)}' is {reference.dtype.name}"
    if not reference.shape.is_fully_defined():
        return f"'{get_variable_path(variable)}' has the shape {reference.shape}"
    return None


class SlotStore:
    """Owns the slots, accumulators, averages and masters of one optimizer.

    An optimizer's `build` calls `set_weights`, then runs Keras's `build`, which requests each
    variable through `create_variable`, and then calls `finalize`.

    Attributes:
        weights: The state of each distinct weight.
        newton_schulz: The orthogonalization of the weights whose rule has a `matrix_shape`.
        stock_rules: The rule at each index in the stock class, if that can differ from ours.
        scalars: The state that all weights share, by name.
        devices: The devices of the weights.
        flat_buffers: The variables of which most of the weights' state is a slice.
        unsupported_reason: Why the kernels cannot update one of the weights, if that is so.
    """

    def __init__(self) -> None:
        self.weights: list[WeightState] = []
        self.newton_schulz: step.NewtonSchulz | None = None
        self.stock_rules: Sequence[step.RuleSpec] = ()
        self.scalars: dict[str, keras.Variable] = {}
        self._weights_by_key: dict[Hashable, WeightState] = {}
        self._weights_by_id: dict[int, WeightState] = {}
        self.devices: set[str] = set()
        self.flat_buffers = FlatBuffers()
        self.unsupported_reason: str | None = None
        self._is_finalized = False
        self._allows_views = False

    def set_weights(
        self,
        variables: Sequence[Variable],
        options: Sequence[ResolvedOptions],
        rules: Sequence[step.RuleSpec],
        state_dtype: str | None,
        hooks: StepHooks,
        master_weight_bits: int,
    ) -> None:
        """Registers the weights. As in Keras, a repeated variable has its last index."""
        self.unsupported_reason = next(filter(None, map(_get_unsupported_reason, variables)), None)
        # Hooks pass variable handles to TensorFlow's own ops, and so does the saver of a Session.
        self._allows_views = (
            not (hooks.find_overridden() or self.unsupported_reason)
            and tf.compat.v1.executing_eagerly_outside_functions()
        )
        self._weights_by_key = {
            get_variable_key(variable): WeightState(
                variable=variable,
                path=get_variable_path(variable),
                index=index,
                rule=rules[index],
                options=options[index],
                state_dtype=validate_state_dtype(
                    options[index].overrides.get("state_dtype", state_dtype)
                ),
                is_lazy=bool(options[index].get("lazy")),
                is_overwritten=hooks.is_overwritten_with_gradient(variable),
            )
            for index, variable in enumerate(variables)
        }
        self.weights = list(self._weights_by_key.values())
        self._weights_by_id = {id(weight.variable): weight for weight in self.weights}
        self.devices = {unwrap_variable(weight.variable).device for weight in self.weights}
        for weight in filter(needs_master_weight, self.weights):
            weight.master_weight_bits = master_weight_bits

    def list_fallback_reasons(self, overridden_hooks: Sequence[str]) -> list[str]:
        """Returns each reason why the kernels cannot run a step."""
        reasons = [f"it overrides `{hook}`" for hook in overridden_hooks]
        if self.unsupported_reason is not None:
            reasons.append(self.unsupported_reason)
        return reasons + sorted(
            set(filter(None, map(diagnostics.get_unsupported_reason, self.devices)))
        )

    def get_weight(self, variable: Variable) -> WeightState | None:
        """Returns the state of a weight, given the weight or its master, or else `None`."""
        return self._weights_by_key.get(get_variable_key(variable))

    def find_weight(self, variable: Variable) -> WeightState:
        """Like `get_weight`, but raises for a variable that is not registered."""
        try:
            weight = self.get_weight(variable)
        except AttributeError:
            raise TypeError(f"Expected a built variable. Received: {variable!r}") from None
        if weight is None:
            raise ValueError(
                f"Unknown variable: '{get_variable_path(variable)}'. An optimizer can only update "
                "the variables that it was built on. Call `optimizer.build` with all of them "
                "first, or create a new optimizer."
            )
        return weight

    def bind_weights(self, variables: Sequence[Variable]) -> list[WeightState]:
        """Returns the state of each of `variables`, bound to that object."""
        return [
            self._weights_by_id.get(id(x)) or self.find_weight(x).bind_variable(x)
            for x in variables
        ]

    def list_other_weights(self, weights: Sequence[WeightState]) -> list[WeightState]:
        """Returns the weights that a rule updates and that are not among `weights`."""
        indices = {weight.index for weight in weights}
        return [x for x in self.weights if x.index not in indices and not x.is_overwritten]

    def _uses_views(self, reference: tf.Variable, shape: Sequence[int] | None = None) -> bool:
        """Returns whether state of `shape`, by default the weight's, goes into the flat buffers."""
        return (
            self._allows_views
            and reference.dtype.is_floating
            and math.prod(reference.shape if shape is None else shape) <= MAX_VIEW_ELEMENTS
            and diagnostics.get_unsupported_reason(reference.device) is None
        )

    def create_variable(
        self,
        weight: WeightState,
        name: str,
        initializer: Initializer,
        add_variable: VariableFactory,
        strategy: tf.distribute.Strategy,
    ) -> keras.Variable:
        """Creates the variable that Keras calls `name` for `weight`, on the weight's device.

        After `finalize`, the caller is a subclass that adds its own state. Such a variable has full
        precision and is not used by the step, whatever its name.
        """
        reference = unwrap_variable(weight.variable)
        if not reference.shape.is_fully_defined():
            raise ValueError(
                f"Cannot create `{name}` for '{weight.path}', because its shape {reference.shape} "
                "is not fully defined. Such a variable needs an optimizer without state, as `SGD`."
            )
        role = None if self._is_finalized else name
        slot_shape = step.SlotShape.PER_ELEMENT
        if role in weight.rule.slot_names:
            slot_shape = weight.rule.get_slot_shape(name)
        initialize = keras.initializers.get(initializer)
        origin = SlotOrigin(weight.index, name, initialize, tuple(reference.shape), slot_shape)
        shape = value_shape = slot_shape.reduce_shape(origin.weight_shape)
        dtype, int8_format = get_compute_dtype_name(reference), None
        if role == "average":
            # Keras's callbacks expect an average to have the dtype of its weight.
            dtype = reference.dtype.name
        elif role in weight.rule.slot_names and not origin.reduced_axes:
            dtype = select_slot_dtype(weight)
        if dtype == "int8" and role in weight.rule.slot_names:
            int8_format = Int8Format(weight.rule, name, shape, weight.is_lazy)
            codes = int8_format.encode(initialize(shape, "float32"))
            shape, initialize = tuple(codes.shape), lambda shape, dtype: tf.identity(codes)

        variable_name = f"{weight.path}_{name}".replace("/", "_").replace(":", "_")
        create = functools.partial(add_variable, shape, initialize, dtype, name=variable_name)
        create_initial_value = functools.partial(initialize, shape, dtype)
        if role is not None and self._uses_views(reference, value_shape):
            is_zero = isinstance(initialize, keras.initializers.Zeros)
            view = self.flat_buffers.add_view(
                tf.TensorSpec(shape, dtype, f"{variable_name}:0"),
                None if is_zero else create_initial_value,
                reference,
                strategy,
            )
            variable = wrap_view(view, create)
        else:
            with contextlib.ExitStack() as scopes:
                scopes.enter_context(strategy.extended.colocate_vars_with(reference))
                if dtype in ("bfloat16", "int8"):
                    scopes.enter_context(initialize_locally(create_initial_value))
                variable = create()
        variable.int8_format = int8_format
        variable.slot_origin = origin

        if role == "average":
            weight.average = variable
        elif role == "gradient_accumulator":
            weight.accumulator = variable
        elif role in weight.rule.slot_names:
            weight.slots[name] = variable
        return variable

    def finalize(self, strategy: tf.distribute.Strategy) -> None:
        """Creates the masters of the half-precision weights, which completes the state."""
        self._is_finalized = True
        for weight in self.weights:
            if (dtype := MASTER_DTYPES.get(weight.master_weight_bits or 0)) is None:
                continue
            weight.master = self._create_master(weight, weight.variable, dtype, strategy)
            if weight.average is not None:
                weight.average_master = self._create_master(weight, weight.average, dtype, strategy)
            self._weights_by_key[get_variable_key(weight.master)] = weight
        self.flat_buffers.allocate_all(strategy)

    def _create_master(
        self,
        weight: WeightState,
        stored: Variable,
        dtype: tf.DType,
        strategy: tf.distribute.Strategy,
    ) -> tf.Variable:
        """Creates a zero-initialized master for `stored`, which is the weight or its average.

        A float32 element is ignored until it rounds to `stored`, so no initial copy is needed.
        """
        name, reference = weight.path.partition(":")[0], unwrap_variable(weight.variable)
        # An HDF5 file of `tf_keras` needs unique names.
        name += "" if stored is weight.variable else "_average"
        if self._uses_views(reference):
            spec = tf.TensorSpec(reference.shape, dtype, f"{name}:0")
            master = self.flat_buffers.add_view(spec, None, reference, strategy)
        else:
            create_zeros = functools.partial(tf.zeros, reference.shape, dtype)
            with strategy.extended.colocate_vars_with(reference), initialize_locally(create_zeros):
                master = tf.Variable(create_zeros, trainable=False, name=name)
        if dtype == tf.int8:
            master.int8_format = CorrectionFormat(stored)
        return master

    def create_entry(self, weight: WeightState) -> step.Entry:
        """Returns this replica's kernel operands for `weight`. The caller adds the gradient."""
        slots = weight.slots
        return step.Entry(
            name=weight.path,
            weight=get_replica_variable(weight.variable),
            slots={name: get_replica_variable(slot) for name, slot in slots.items()},
            index=weight.index,
            master=_get_operand(weight.master),
            accumulator=_get_operand(weight.accumulator),
            average=_get_operand(weight.average),
            average_master=_get_operand(weight.average_master),
            blocks_within_rows=weight.is_lazy and any(x.dtype == "int8" for x in slots.values()),
            round_stochastically=weight.state_dtype is not None,
            round_weight_stochastically=weight.master_weight_bits == 16,
        )
