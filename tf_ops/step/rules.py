"""The arguments and slots of each C++ update rule, by name and in the kernel's order."""

import dataclasses
import enum
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple


class SlotShape(enum.Enum):
    """Which axes of a weight its slot omits. The slot holds a mean over those axes."""

    PER_ELEMENT = enum.auto()
    # One value for each row of the matrices in the last two axes.
    PER_ROW = enum.auto()
    # One value for each column of those matrices.
    PER_COLUMN = enum.auto()
    # One value for each index of the first axis, which a sparse gradient calls a row.
    PER_TABLE_ROW = enum.auto()

    def get_reduced_axes(self, rank: int) -> tuple[int, ...]:
        """Returns the omitted axes. Only `PER_ELEMENT` is valid for a `rank` below 2."""
        return {
            SlotShape.PER_ELEMENT: (),
            SlotShape.PER_ROW: (rank - 1,),
            SlotShape.PER_COLUMN: (rank - 2,),
            SlotShape.PER_TABLE_ROW: tuple(range(1, rank)),
        }[self]

    def reduce_shape(self, weight_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the slot for a weight of `weight_shape`."""
        axes = self.get_reduced_axes(len(weight_shape))
        return tuple(size for axis, size in enumerate(weight_shape) if axis not in axes)


@dataclasses.dataclass(frozen=True)
class SlotSpec:
    """One state variable that a rule keeps for each weight.

    Attributes:
        name: The name of the corresponding variable in Keras's optimizer.
        is_optional: Whether the rule also runs without this slot.
        shape: Its shape relative to the weight's. Only `PER_ELEMENT` can have reduced precision.
        holds_weight_values: Whether it is a sequence of weights, to which a constraint applies.
    """

    name: str
    is_optional: bool = False
    shape: SlotShape = SlotShape.PER_ELEMENT
    holds_weight_values: bool = False


class MatrixShape(NamedTuple):
    """The stack of matrices that a weight is reshaped to."""

    matrix_count: int
    rows: int
    columns: int


@dataclasses.dataclass(frozen=True)
class RuleSpec:
    """The signature of an update rule.

    Attributes:
        name: The value of the ops' `rule` attribute.
        arguments: The names of the rule's scalar arguments.
        slots: The rule's state.
        squares_gradient: Whether a gradient overflows in the rule if its square does.
        applies_weight_decay: Whether the rule itself applies decoupled weight decay. The
            `decay_count` of its entries is then 0.
        matrix_shape: For `MUON`, the matrices of the weights that have this copy of the rule.
    """

    name: str
    arguments: tuple[str, ...]
    slots: tuple[SlotSpec, ...]
    squares_gradient: bool = True
    applies_weight_decay: bool = False
    matrix_shape: MatrixShape | None = None

    @functools.cached_property
    def slot_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots)

    @functools.cached_property
    def is_factored(self) -> bool:
        """Whether the slots are the row and column moments of the matrices in the last two axes."""
        return any(slot.shape is SlotShape.PER_COLUMN for slot in self.slots)

    @functools.cached_property
    def is_rowwise(self) -> bool:
        """Whether a slot has one value for each index of the first axis."""
        return any(slot.shape is SlotShape.PER_TABLE_ROW for slot in self.slots)

    def get_slot_index(self, name: str) -> int:
        if name not in self.slot_names:
            raise ValueError(
                f"Rule {self.name} has no slot '{name}'. Expected one of {self.slot_names}."
            )
        return self.slot_names.index(name)

    def get_slot_shape(self, name: str) -> SlotShape:
        return self.slots[self.get_slot_index(name)].shape

    def replace_slot_shape(self, name: str, shape: SlotShape) -> RuleSpec:
        """Returns a copy of this rule in which the slot `name` has `shape`."""
        slots, index = list(self.slots), self.get_slot_index(name)
        slots[index] = dataclasses.replace(slots[index], shape=shape)
        return dataclasses.replace(self, slots=tuple(slots))

    def get_slot_mask(self, names: Collection[str]) -> int:
        """Returns the Apply op's `slots` attribute, which has one bit for each slot in `names`."""
        return sum(1 << self.get_slot_index(name) for name in names)


_MOMENT_ARGUMENTS = ("beta_1", "beta_2", "epsilon")
_MOMENT_SLOTS = (SlotSpec("momentum"), SlotSpec("velocity"))

SGD = RuleSpec(
    "Sgd",
    ("momentum", "nesterov"),
    (SlotSpec("momentum", is_optional=True),),
    squares_gradient=False,
)
ADAM = RuleSpec(
    "Adam",
    (*_MOMENT_ARGUMENTS, "beta_1_power", "beta_2_power", "nesterov", "paper_epsilon"),
    (*_MOMENT_SLOTS, SlotSpec("velocity_hat", is_optional=True)),
)
RMSPROP = RuleSpec(
    "RmsProp",
    ("rho", "momentum", "epsilon"),
    (
        SlotSpec("velocity"),
        SlotSpec("momentum", is_optional=True),
        SlotSpec("average_gradient", is_optional=True),
    ),
)
ADAGRAD = RuleSpec("Adagrad", ("epsilon",), (SlotSpec("accumulator"),))
ADADELTA = RuleSpec(
    "Adadelta",
    ("rho", "epsilon"),
    (SlotSpec("accumulated_grad"), SlotSpec("accumulated_delta_var")),
)
ADAMAX = RuleSpec(
    "Adamax",
    (*_MOMENT_ARGUMENTS, "beta_1_power"),
    (SlotSpec("momentum"), SlotSpec("norm")),
    squares_gradient=False,
)
NADAM = RuleSpec(
    "Nadam",
    (*_MOMENT_ARGUMENTS, "beta_2_power", "momentum", "next_momentum", "momentum_product"),
    _MOMENT_SLOTS,
)
LION = RuleSpec("Lion", ("beta_1", "beta_2"), (SlotSpec("momentum"),), squares_gradient=False)
LAMB = RuleSpec("Lamb", (*_MOMENT_ARGUMENTS, "beta_1_power", "beta_2_power"), _MOMENT_SLOTS)
_ADAFACTOR_ARGUMENTS = (
    "beta_2_decay",
    "epsilon_1",
    "epsilon_2",
    "clip_threshold",
    "one_minus_beta_2",
    "max_rate",
)
ADAFACTOR = RuleSpec("Adafactor", _ADAFACTOR_ARGUMENTS, (SlotSpec("velocity"),))
FACTORED_ADAFACTOR = RuleSpec(
    "FactoredAdafactor",
    _ADAFACTOR_ARGUMENTS,
    (
        SlotSpec("row_velocity", shape=SlotShape.PER_ROW),
        SlotSpec("column_velocity", shape=SlotShape.PER_COLUMN),
    ),
)
FTRL = RuleSpec(
    "Ftrl",
    (
        "learning_rate_power",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "l2_shrinkage_regularization_strength",
        "beta",
    ),
    (SlotSpec("accumulator"), SlotSpec("linear")),
)
SCHEDULE_FREE_ADAMW = RuleSpec(
    "ScheduleFreeAdamW",
    (
        *_MOMENT_ARGUMENTS,
        "warmup_steps",
        "beta_2_power",
        "warmup_factor",
        "average_rate",
        "holds_average",
    ),
    (SlotSpec("momentum", holds_weight_values=True), SlotSpec("velocity")),
    applies_weight_decay=True,
)
_MUON_ARGUMENTS = (
    *("adam_beta_1", "adam_beta_2", "epsilon", "adam_lr_ratio", "adam_weight_decay", "momentum"),
    *("nesterov", "beta_1_power", "beta_2_power"),
)
MUON = RuleSpec("Muon", _MUON_ARGUMENTS, (SlotSpec("momentum"),))
MUON_ADAM = RuleSpec("MuonAdam", _MUON_ARGUMENTS, _MOMENT_SLOTS)


def _create_rowwise_rule(rule: RuleSpec, *row_slot_names: str) -> RuleSpec:
    for name in row_slot_names:
        rule = rule.replace_slot_shape(name, SlotShape.PER_TABLE_ROW)
    return dataclasses.replace(rule, name=f"Rowwise{rule.name}")


# The row-wise form of each rule that has one, by the name of that rule.
ROWWISE_RULES = {
    ADAM.name: _create_rowwise_rule(ADAM, "velocity", "velocity_hat"),
    ADAGRAD.name: _create_rowwise_rule(ADAGRAD, "accumulator"),
}

RULES = {
    rule.name: rule
    for rule in (
        SGD,
        ADAM,
        RMSPROP,
        ADAGRAD,
        ADADELTA,
        ADAMAX,
        NADAM,
        LION,
        LAMB,
        ADAFACTOR,
        FACTORED_ADAFACTOR,
        FTRL,
        *ROWWISE_RULES.values(),
        MUON,
        MUON_ADAM,
        SCHEDULE_FREE_ADAMW,
    )
}
