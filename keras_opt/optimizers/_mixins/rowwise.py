"""The `rowwise` argument of the optimizers whose rule has a row-wise form."""

from collections.abc import Sequence

from keras_opt._compat.variables import Variable, unwrap_variable
from keras_opt._config.embedding_tables import is_embedding_table
from keras_opt._config.weight_options import ResolvedOptions
from keras_opt.optimizers._mixins.configuration import ConfigurationMixin
from tf_ops import step


class RowwiseMixin(ConfigurationMixin):
    """Gives the row-wise rule to embedding tables, and to the weights that options select."""

    rowwise: bool

    def _select_rules(
        self, variables: Sequence[Variable], options: Sequence[ResolvedOptions]
    ) -> list[step.RuleSpec]:
        rule = self.SPEC.rule
        rules = [
            step.ROWWISE_RULES[rule.name] if self._is_rowwise(variable, weight_options) else rule
            for variable, weight_options in zip(variables, options, strict=True)
        ]
        is_overridden = any(x.is_overridden("rowwise") for x in options)
        if self.rowwise and not is_overridden and not any(x.is_rowwise for x in rules):
            self._warnings.warn(
                f"`rowwise=True` has no effect on optimizer '{self.name}', because none of its "
                "matrices has a name that ends in 'embeddings' or 'embedding'. Select the tables "
                "with `set_weight_options(..., rowwise=True)`.",
                key="rowwise",
            )
        return rules

    def _is_rowwise(self, variable: Variable, options: ResolvedOptions) -> bool:
        # Each element of a vector is a row, so the two rules are the same for it.
        if (unwrap_variable(variable).shape.rank or 0) < 2:
            return False
        return bool(options.overrides.get("rowwise", self.rowwise and is_embedding_table(variable)))
