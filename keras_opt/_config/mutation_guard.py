"""Decides which assignments existing state or an already traced step would silently ignore."""

import dataclasses
import weakref

import tensorflow as tf

from keras_opt._config.constraints import Constraint, is_dynamic

# These attributes determine which variables `build` creates.
_STATE_ATTRIBUTES = frozenset(
    {
        "amsgrad",
        "centered",
        "exclude_embeddings",
        "exclude_layers",
        "gradient_accumulation_steps",
        "lazy",
        "master_weight_bits",
        "matrix_selection",
        "momentum",
        "rowwise",
        "state_dtype",
        "use_ema",
    }
)
# These attributes select the ops of a step, so a traced step holds them as constants.
FEATURE_ATTRIBUTES = _STATE_ATTRIBUTES | {
    "epsilon_form",
    "muon_a",
    "muon_b",
    "muon_c",
    "nesterov",
    "ns_steps",
    "rms_rate",
    "skip_nonfinite",
}


def _get_tracing_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@dataclasses.dataclass
class MutationGuard:
    """Tracks how a built optimizer has been used, which decides the effect of an assignment.

    Attributes:
        constant_names: The hyperparameters that a subclass's code reads as Python numbers.
        has_scaled_loss: Whether the optimizer's own `scale_loss` has read `loss_scale_factor`.
        was_loss_scale_assigned: Whether that factor was assigned before any step was traced.
    """

    constant_names: set[str] = dataclasses.field(default_factory=set)
    has_scaled_loss: bool = False
    was_loss_scale_assigned: bool = False
    # The graphs that contain a valid step. A dead reference counts, because a function that was
    # compiled from a graph can outlive it.
    _step_graphs: list[weakref.ref[tf.Graph]] = dataclasses.field(default_factory=list)

    # The names that were assigned inside a `tf.function` before `build`, with its graph.
    _early_assignments: dict[str, weakref.ref[tf.Graph]] = dataclasses.field(default_factory=dict)

    def record_assignment(self, name: str, *, is_built: bool) -> None:
        self.was_loss_scale_assigned |= name == "loss_scale_factor" and not self._step_graphs
        if not is_built and (graph := _get_tracing_graph()) is not None:
            self._early_assignments[name] = weakref.ref(graph)

    def list_early_assignments(self) -> list[str]:
        """Returns the names that the function being traced assigned before `build`."""
        graph = _get_tracing_graph()
        return [x for x, ref in self._early_assignments.items() if graph and ref() is graph]

    def record_step(self) -> None:
        if (graph := _get_tracing_graph()) is not None:
            self._step_graphs.append(weakref.ref(graph))

    def forget_traced_steps(self) -> bool:
        """Returns whether any step was traced, other than earlier in the graph being traced.

        Such a step precedes the assignment in program order, so it remains valid.
        """
        graph = _get_tracing_graph()
        if all(graph is not None and reference() is graph for reference in self._step_graphs):
            return False
        self._step_graphs.clear()
        return True

    def validate_feature(self, name: str, old: object, new: object) -> bool:
        """Returns whether a change of the non-numeric attribute `name` requires a new trace.

        Raises:
            ValueError: If it requires other state.
        """
        if old != new and name in _STATE_ATTRIBUTES:
            raise _create_state_error(name, old, new)
        return old != new

    def validate_hyperparameter(
        self, name: str, constraint: Constraint, old: object, new: object
    ) -> bool:
        """Returns whether a change of the hyperparameter `name` requires a new trace.

        Raises:
            ValueError: If it requires other state, or if the loss would keep its old scale.
        """
        is_toggled = constraint.is_enabled(old) != constraint.is_enabled(new)
        if is_toggled and name in _STATE_ATTRIBUTES:
            raise _create_state_error(name, old, new)
        if is_dynamic(old) or is_dynamic(new):
            requires_trace = old is not new
        else:
            # A `MultiOptimizer` assigns the factor to its members, and scales the loss itself.
            is_scaled_outside = self.was_loss_scale_assigned and not self.has_scaled_loss
            is_constant = name in self.constant_names or (
                name == "loss_scale_factor" and is_scaled_outside
            )
            requires_trace = is_toggled or (is_constant and old != new)
        # The loss may be scaled in another function than the step, where nothing could raise.
        if requires_trace and name == "loss_scale_factor" and self._step_graphs:
            raise ValueError(
                f"`loss_scale_factor` cannot change from {old!r} to {new!r} after a step has been "
                "traced, because the traced loss would keep its old scale. It follows only a "
                "number that replaces a number, and only through this optimizer's `scale_loss`."
            )
        return requires_trace


def _create_state_error(name: str, old: object, new: object) -> ValueError:
    return ValueError(
        f"Changing `{name}` from {old!r} to {new!r} would add or remove state of an optimizer that "
        "is already built. Pass it to the constructor."
    )
