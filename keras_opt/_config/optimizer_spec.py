"""The static description of an optimizer class."""

import dataclasses
import functools
from collections.abc import Mapping

from keras_opt._config.constraints import BASE_HYPERPARAMETERS, Constraint
from keras_opt._config.weight_options import INHERITED_OPTIONS
from tf_ops.step import Hyperparameter, RuleSpec

# The constructor arguments that every fused optimizer adds to Keras's, with their defaults.
BASE_EXTRA_ARGUMENTS: Mapping[str, object] = {
    "skip_nonfinite": False,
    "lazy": False,
    "state_dtype": None,
    "master_weight_bits": 32,
}


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    """What distinguishes one fused optimizer class from another.

    Attributes:
        rule: The update rule of the kernels, unless `_select_rules` gives a weight another.
        rule_hyperparameters: The numeric attributes that the rule reads, with their constraints.
        extra_arguments: The constructor arguments that Keras lacks, with their defaults. A config
            contains only those that differ from the default.
        velocity_includes_learning_rate: Whether the learning rate is multiplied into a slot. If so,
            `learning_rate_scale` scales the step, and the slot is updated unscaled.
        option_attributes: The attributes that provide the defaults of per-weight options.
        stock_equivalent_arguments: The values of `extra_arguments` that give Keras's results, where
            the default does not.
    """

    rule: RuleSpec
    rule_hyperparameters: Mapping[str, Constraint]
    extra_arguments: Mapping[str, object] = dataclasses.field(
        default_factory=lambda: BASE_EXTRA_ARGUMENTS
    )
    velocity_includes_learning_rate: bool = False
    option_attributes: tuple[str, ...] = INHERITED_OPTIONS
    stock_equivalent_arguments: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def hyperparameters(self) -> Mapping[str, Constraint]:
        """The constraints of all numeric attributes other than `learning_rate`.

        Their order is the one that the Decide kernel expects.
        """
        constraints = {**BASE_HYPERPARAMETERS, **self.rule_hyperparameters}
        names = [member.name.lower() for member in Hyperparameter]
        names += self.rule.arguments[: len(self.rule_hyperparameters)]
        return {name: constraints[name] for name in names}
