// All update rules. A rule is a struct template over the compute type T. It is constructed from the
// RuleInputs of one weight, and then called on values of a scalar or vector type V: the gradient
// `g`, the weight `w` and the slots in `state`. Like core/math.inc, these files have no include
// guards.

#include "core/rules/moments.inc"
#include "core/rules/moving_average.inc"
#include "core/rules/operands.inc"

#include "core/rules/adadelta.inc"
#include "core/rules/adafactor.inc"
#include "core/rules/adagrad.inc"
#include "core/rules/adam.inc"
#include "core/rules/adamax.inc"
#include "core/rules/factored_adafactor.inc"
#include "core/rules/ftrl.inc"
#include "core/rules/lamb.inc"
#include "core/rules/lion.inc"
#include "core/rules/muon.inc"
#include "core/rules/muon_adam.inc"
#include "core/rules/nadam.inc"
#include "core/rules/rms_prop.inc"
#include "core/rules/rowwise_adagrad.inc"
#include "core/rules/rowwise_adam.inc"
#include "core/rules/schedule_free_adam_w.inc"
#include "core/rules/sgd.inc"

// Lists each rule with its file, which the library embeds for NVRTC. SavedModels store the names.
#define KO_RULES(X)                                           \
  X(Sgd, "core/rules/sgd.inc")                                \
  X(Adam, "core/rules/adam.inc")                              \
  X(RmsProp, "core/rules/rms_prop.inc")                       \
  X(Adagrad, "core/rules/adagrad.inc")                        \
  X(RowwiseAdam, "core/rules/rowwise_adam.inc")               \
  X(RowwiseAdagrad, "core/rules/rowwise_adagrad.inc")         \
  X(Adadelta, "core/rules/adadelta.inc")                      \
  X(Adamax, "core/rules/adamax.inc")                          \
  X(Nadam, "core/rules/nadam.inc")                            \
  X(Lion, "core/rules/lion.inc")                              \
  X(Lamb, "core/rules/lamb.inc")                              \
  X(Adafactor, "core/rules/adafactor.inc")                    \
  X(FactoredAdafactor, "core/rules/factored_adafactor.inc")   \
  X(Ftrl, "core/rules/ftrl.inc")                              \
  X(ScheduleFreeAdamW, "core/rules/schedule_free_adam_w.inc") \
  X(Muon, "core/rules/muon.inc")                              \
  X(MuonAdam, "core/rules/muon_adam.inc")

// Returns the trust ratio of the rule that has the index `rule` in KO_RULES.
KO_INLINE double ComputeTrustRatio(int rule, const RuleInputs& inputs, TrustRatioNorms norms) {
#define KO_RETURN_IF_SELECTED(Rule, file) \
  if (rule-- == 0) return Rule<float>::ComputeTrustRatio(inputs, norms);
  KO_RULES(KO_RETURN_IF_SELECTED)
#undef KO_RETURN_IF_SELECTED
  return 1;
}
