"""The interface between an optimizer and the step kernels.

An optimizer describes each weight as an `Entry`, and creates an `UpdatePlan` from the entries. In
each step it calls the plan's `measure` if the decision depends on the gradient norms, then
`decide`, and then the plan's `apply`.

This package is internal to the distribution: it is not part of the documented API.
"""

from tf_ops._compat import Signature, has_signature
from tf_ops.step.abi import (
    NO_ROW,
    Action,
    DecisionEntryFlag,
    DecisionFlag,
    Flag,
    Hyperparameter,
    LossScaleHyperparameter,
    Option,
    Scalar,
)
from tf_ops.step.decisions import DecisionOperands, KernelDecision, LossScaleOperands, decide
from tf_ops.step.entries import Entry
from tf_ops.step.gradients import (
    Gradient,
    SummedRows,
    coalesce_gradients,
    flatten_slices,
    get_check_op_name,
    get_gradient_signature,
    sum_duplicate_rows,
    validate_gradient,
)
from tf_ops.step.matrices import MatrixUpdatePlan
from tf_ops.step.newton_schulz import NewtonSchulz
from tf_ops.step.plans import ApplyResult, KernelGradient, UpdatePlan, compute_norm
from tf_ops.step.quantization import decode_int8, encode_int8
from tf_ops.step.rules import (
    ADADELTA,
    ADAFACTOR,
    ADAGRAD,
    ADAM,
    ADAMAX,
    FACTORED_ADAFACTOR,
    FTRL,
    LAMB,
    LION,
    MUON,
    MUON_ADAM,
    NADAM,
    RMSPROP,
    ROWWISE_RULES,
    RULES,
    SCHEDULE_FREE_ADAMW,
    SGD,
    MatrixShape,
    RuleSpec,
    SlotShape,
    SlotSpec,
)
from tf_ops.step.scalars import (
    Number,
    Operand,
    Scalars,
    TensorLike,
    as_float64,
    get_compute_dtype,
    pack_vector,
    replace_zero_epsilon,
)
from tf_ops.step.updates import apply_updates, update_tensors
from tf_ops.step.views import SLICE_ALIGNMENT_BYTES, SlotView

__all__ = [
    "ADADELTA",
    "ADAFACTOR",
    "ADAGRAD",
    "ADAM",
    "ADAMAX",
    "FACTORED_ADAFACTOR",
    "FTRL",
    "LAMB",
    "LION",
    "MUON",
    "MUON_ADAM",
    "NADAM",
    "NO_ROW",
    "RMSPROP",
    "ROWWISE_RULES",
    "RULES",
    "SCHEDULE_FREE_ADAMW",
    "SGD",
    "SLICE_ALIGNMENT_BYTES",
    "Action",
    "ApplyResult",
    "DecisionEntryFlag",
    "DecisionFlag",
    "DecisionOperands",
    "Entry",
    "Flag",
    "Gradient",
    "Hyperparameter",
    "KernelDecision",
    "KernelGradient",
    "LossScaleHyperparameter",
    "LossScaleOperands",
    "MatrixShape",
    "MatrixUpdatePlan",
    "NewtonSchulz",
    "Number",
    "Operand",
    "Option",
    "RuleSpec",
    "Scalar",
    "Scalars",
    "Signature",
    "SlotShape",
    "SlotSpec",
    "SlotView",
    "SummedRows",
    "TensorLike",
    "UpdatePlan",
    "apply_updates",
    "as_float64",
    "coalesce_gradients",
    "compute_norm",
    "decide",
    "decode_int8",
    "encode_int8",
    "flatten_slices",
    "get_check_op_name",
    "get_compute_dtype",
    "get_gradient_signature",
    "has_signature",
    "pack_vector",
    "replace_zero_epsilon",
    "sum_duplicate_rows",
    "update_tensors",
    "validate_gradient",
]
