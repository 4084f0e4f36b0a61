"""The numeric constants that Python and the C++ kernels share.

SavedModels store these values, so add new members at the end and never renumber one. A test
compares them with the table that the library exports from `keras_opt_abi_table()`.
"""

import enum

# Pads the end of the sorted row indices of a sparse gradient. It is the largest int64.
NO_ROW = 2**63 - 1
# The clip factor with which Decide marks a weight that has no gradient in this update.
IDLE_CLIP_FACTOR = -1.0


class Action(enum.IntEnum):
    """What the Apply kernel does with the gradients."""

    SKIP = 0
    ACCUMULATE = 1
    UPDATE = 2


class Scalar(enum.IntEnum):
    """Indices in the `scalars` vector. The rule's arguments follow, from index `len(Scalar)`."""

    ACTION = 0
    UNSCALE = 1
    ACCUMULATION_STEPS = 2
    CLIP_VALUE = 3
    LEARNING_RATE = 4
    STEP_COUNT = 5
    AVERAGE_MOMENTUM = 6
    OVERWRITE_WITH_AVERAGE = 7


class Option(enum.IntEnum):
    """Columns of the `options` table, which has one row for each weight."""

    COUPLED_DECAY = 0
    WEIGHT_DECAY = 1
    LEARNING_RATE_SCALE = 2


class Flag(enum.IntFlag):
    """Bits of an entry's element in the `flags` attribute. `Entry` describes their meaning."""

    HAS_GRADIENT = 1
    SPARSE = 2
    LAZY = 4
    HAS_MASTER = 8
    HAS_ACCUMULATOR = 16
    HAS_AVERAGE = 32
    BLOCKS_WITHIN_ROWS = 64
    ROUND_STOCHASTICALLY = 128
    RESETS_ACCUMULATOR = 256
    HAS_CORRECTION = 512
    ROUND_WEIGHT_STOCHASTICALLY = 1024


class Hyperparameter(enum.IntEnum):
    """Indices in the `hyperparameters` vector of Decide. The rule's hyperparameters follow."""

    WEIGHT_DECAY = 0
    CLIPNORM = 1
    CLIPVALUE = 2
    GLOBAL_CLIPNORM = 3
    LOSS_SCALE_FACTOR = 4
    EMA_MOMENTUM = 5
    EMA_OVERWRITE_FREQUENCY = 6
    GRADIENT_ACCUMULATION_STEPS = 7


class LossScaleHyperparameter(enum.IntEnum):
    """Indices in the hyperparameter vector of a dynamic loss scale."""

    DYNAMIC_GROWTH_STEPS = 0
    MIN_SCALE = 1


class DecisionFlag(enum.IntFlag):
    """Bits of the `flags` attribute of Decide. Those from `HAS_NORMS` on each add inputs."""

    SKIPS_NONFINITE = 1
    CLIPS_BY_GLOBAL_NORM = 2
    # The norms are those of the scaled gradients.
    UNSCALES_NORMS = 4
    HAS_NORMS = 8
    HAS_LOSS_SCALE = 16
    USES_AVERAGES = 32
    HAS_RULE_STATE = 64
    CHECKS_OVERWRITES = 128
    CHECKS_INDICES = 256


class DecisionEntryFlag(enum.IntFlag):
    """Bits that describe one gradient to Decide."""

    IS_FLOAT64 = 1
    # Zeros in place of a missing gradient. The rule runs only if the weight has accumulated one.
    IS_PLACEHOLDER = 2
