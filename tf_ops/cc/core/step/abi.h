// The numbers that Python passes to the step ops. SavedModels store them, so an existing value must
// never change. Each list defines both an enum and its entry in keras_opt_abi_table().
#ifndef KERAS_OPT_CORE_STEP_ABI_H_
#define KERAS_OPT_CORE_STEP_ABI_H_

#include "core/types.h"

// Indices into `scalars`, the float64 vector that holds the decision and the hyperparameters of a
// step. A kClipValue of zero disables clipping by value, and kStepCount seeds stochastic rounding.
// The arguments of the rule start at kRuleArguments. A negative kAverageMomentum is that
// momentum negated, and marks each element of an average that is zero as unfilled.
#define KO_SCALARS(X)         \
  X(kAction, 0)               \
  X(kUnscale, 1)              \
  X(kAccumulationSteps, 2)    \
  X(kClipValue, 3)            \
  X(kLearningRate, 4)         \
  X(kStepCount, 5)            \
  X(kAverageMomentum, 6)      \
  X(kOverwriteWithAverage, 7) \
  X(kRuleArguments, 8)

// Columns of `options`, the float64 table that has one row for each weight.
#define KO_OPTIONS(X) \
  X(kCoupledDecay, 0) \
  X(kWeightDecay, 1)  \
  X(kLearningRateScale, 2)

// Bits of `flags`, which describes each weight of a call. With kLazy, the rule skips the rows that
// have no gradient. With kBlocksWithinRows, no block of int8 state crosses a row boundary.
// kRoundStochastically applies to the slots. A half-precision weight and its average have at most
// one of kHasMaster (a float32 copy), kHasCorrection (an int8 master, see core/step/codec.inc) and
// kRoundWeightStochastically (no master).
#define KO_FLAGS(X)            \
  X(kHasGradient, 1)           \
  X(kSparse, 2)                \
  X(kLazy, 4)                  \
  X(kHasMaster, 8)             \
  X(kHasAccumulator, 16)       \
  X(kHasAverage, 32)           \
  X(kBlocksWithinRows, 64)     \
  X(kRoundStochastically, 128) \
  X(kResetsAccumulator, 256)   \
  X(kHasCorrection, 512)       \
  X(kRoundWeightStochastically, 1024)

// Values of `scalars[kAction]`.
#define KO_ACTIONS(X) \
  X(kSkip, 0)         \
  X(kAccumulate, 1)   \
  X(kUpdate, 2)

// Indices into the `hyperparameters` of Decide, in which zero disables a feature. The leading
// arguments of the rule start at kRuleHyperparameters. Decide takes kWeightDecay and
// kGlobalClipnorm from `options` instead, because each weight can override them.
#define KO_HYPERPARAMETERS(X)      \
  X(kWeightDecay, 0)               \
  X(kClipnorm, 1)                  \
  X(kClipvalue, 2)                 \
  X(kGlobalClipnorm, 3)            \
  X(kLossScaleFactor, 4)           \
  X(kEmaMomentum, 5)               \
  X(kEmaOverwriteFrequency, 6)     \
  X(kGradientAccumulationSteps, 7) \
  X(kRuleHyperparameters, 8)

// Indices into the `loss_scale_hyperparameters` of Decide.
#define KO_LOSS_SCALE_HYPERPARAMETERS(X) \
  X(kDynamicGrowthSteps, 0)              \
  X(kMinScale, 1)

// Bits of the `flags` of Decide. Those from kHasNorms on each add inputs to `state`, in this order.
// kUnscalesNorms means that `norms` are those of the scaled gradients.
#define KO_DECISION_FLAGS(X) \
  X(kSkipsNonfinite, 1)      \
  X(kClipsByGlobalNorm, 2)   \
  X(kUnscalesNorms, 4)       \
  X(kHasNorms, 8)            \
  X(kHasLossScale, 16)       \
  X(kUsesAverages, 32)       \
  X(kHasRuleState, 64)       \
  X(kChecksOverwrites, 128)  \
  X(kChecksIndices, 256)

// Bits of the second column of the `entries` of Decide. A placeholder is a zero gradient in place
// of a missing one. The rule is applied to it only if its weight has accumulated a gradient.
#define KO_DECISION_ENTRY_FLAGS(X) \
  X(kIsFloat64, 1)                 \
  X(kIsPlaceholder, 2)

namespace keras_opt {

#define KO_ENUMERATOR(name, value) name = value,
enum Scalar { KO_SCALARS(KO_ENUMERATOR) };
enum Option { KO_OPTIONS(KO_ENUMERATOR) kOptionCount };
enum Flag : int32_t { KO_FLAGS(KO_ENUMERATOR) };
enum Action { KO_ACTIONS(KO_ENUMERATOR) };
struct Hyperparameter {
  enum { KO_HYPERPARAMETERS(KO_ENUMERATOR) };
};
enum LossScaleHyperparameter {
  KO_LOSS_SCALE_HYPERPARAMETERS(KO_ENUMERATOR) kLossScaleHyperparameterCount
};
enum DecisionFlag { KO_DECISION_FLAGS(KO_ENUMERATOR) };
enum DecisionEntryFlag { KO_DECISION_ENTRY_FLAGS(KO_ENUMERATOR) };
#undef KO_ENUMERATOR

#define KO_OR_VALUE(name, value) | value
constexpr int32_t kAllFlags = 0 KO_FLAGS(KO_OR_VALUE);
#undef KO_OR_VALUE

// Apply treats an entry with this clip factor as if it had no gradient.
constexpr double kIdleClipFactor = -1;

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_STEP_ABI_H_
