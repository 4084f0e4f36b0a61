"""The operands of one weight in a step."""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from tf_ops.step.abi import Flag
from tf_ops.step.gradients import SummedRows
from tf_ops.step.rules import RuleSpec


@dataclasses.dataclass(slots=True)
class Entry:
    """One weight, with its gradient and its state. Each variable may be a `SlotView`.

    Attributes:
        name: The name that error messages use for the weight.
        weight: The variable to update.
        gradient: A tensor, or a result of `coalesce_gradients`. If it is None, only
            `accumulator` and `average` are updated.
        slots: The rule's slots that are present, by name.
        index: The weight's row in the `options` table. It also seeds stochastic rounding.
        master: The float32 copy of a half-precision `weight`, or its int8 correction.
        accumulator: The sum of the gradients since the last update.
        average: The moving average of `weight`.
        average_master: The same for `average`.
        lazy: Whether the rule skips the rows that a sparse gradient does not contain.
        blocks_within_rows: Whether each row of int8 state starts a new quantization block.
        round_stochastically: Whether reduced-precision slots are rounded stochastically.
        round_weight_stochastically: Whether a half-precision `weight` without a `master` is rounded
            stochastically, and `average` too. With a correction they always are.
        resets_accumulator: Whether an update sets `accumulator` to zero.
        decay_count: The number of times that decoupled weight decay is applied.
    """

    name: str
    weight: tf.Variable
    gradient: tf.Tensor | SummedRows | None = None
    slots: Mapping[str, tf.Variable] = dataclasses.field(default_factory=dict)
    index: int = 0
    master: tf.Variable | None = None
    accumulator: tf.Variable | None = None
    average: tf.Variable | None = None
    average_master: tf.Variable | None = None
    lazy: bool = False
    blocks_within_rows: bool = False
    round_stochastically: bool = False
    round_weight_stochastically: bool = False
    resets_accumulator: bool = True
    decay_count: int = 1

    def get_flags(self) -> int:
        """Returns this entry's element of the `flags` attribute."""
        # The products are plain integers. `Flag.__or__` is several times slower, and an eager step
        # calls this method for every weight.
        is_sparse = isinstance(self.gradient, SummedRows)
        has_correction = self.master is not None and self.master.dtype == tf.int8
        return (
            Flag.HAS_GRADIENT * (self.gradient is not None)
            + Flag.SPARSE * is_sparse
            + Flag.LAZY * (is_sparse and self.lazy)
            + Flag.HAS_MASTER * (self.master is not None and not has_correction)
            + Flag.HAS_CORRECTION * has_correction
            + Flag.ROUND_WEIGHT_STOCHASTICALLY * self.round_weight_stochastically
            + Flag.HAS_ACCUMULATOR * (self.accumulator is not None)
            + Flag.HAS_AVERAGE * (self.average is not None)
            + Flag.BLOCKS_WITHIN_ROWS * self.blocks_within_rows
            + Flag.ROUND_STOCHASTICALLY * self.round_stochastically
            + Flag.RESETS_ACCUMULATOR * self.resets_accumulator
        )

    def list_variables(self, rule: RuleSpec) -> list[tf.Variable]:
        """Returns the variables that the Apply kernel writes, in the order that it expects."""
        slots = () if self.gradient is None else map(self.slots.get, rule.slot_names)
        variables = (
            self.weight,
            self.master,
            *slots,
            self.accumulator,
            self.average,
            self.average_master,
        )
        return [variable for variable in variables if variable is not None]
