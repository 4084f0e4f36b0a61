// The decision of a step: whether to skip, accumulate or update, the clip factors, the scalars that
// Apply reads, and the next values of the counters and the loss scale. The CPU and the GPU both
// compile this header.
#ifndef KERAS_OPT_CORE_STEP_DECISION_H_
#define KERAS_OPT_CORE_STEP_DECISION_H_

#include "core/step/step.h"
#include "core/sum_of_squares.h"

namespace keras_opt {

// The column of `options` that follows those of Apply.
constexpr int kGlobalClipNormColumn = kOptionCount;
constexpr double kMaxLossScale = 0x1p127;
// Below 1, the loss scale doubles at least this often. A run of invalid batches can take it down to
// 2^-24, where gradients underflow, and this brings it back to 1 within 96 steps.
constexpr double kGrowthStepsBelowOne = 4;

// A float32 or float64 scalar.
struct FloatScalar {
  const void* data;
  DType dtype;

  KO_INLINE double Load() const {
    return dtype == DType::kFloat64 ? *static_cast<const double*>(data)
                                    : *static_cast<const float*>(data);
  }
};

// One row of the input `entries`.
struct DecisionEntry {
  int64_t option_row;
  int64_t flags;  // Bits of DecisionEntryFlag.
};

// The operands of one Decide call. Absent inputs are null. tf/step_ops.cc describes each of them.
struct Decision {
  int32_t rule;
  int32_t flags;           // Bits of DecisionFlag.
  int32_t true_arguments;  // The mask of the rule's boolean arguments that are true.

  const double* hyperparameters;
  int64_t hyperparameter_count;
  const double* options;
  int64_t option_rows, option_stride;
  const DecisionEntry* entries;
  int64_t entry_count;
  const double* norms;
  const double* learning_rate;
  const int64_t* call_count;
  const double* loss_scale_hyperparameters;
  const float* loss_scale;
  const int64_t* finite_step_count;
  const int64_t* has_average;
  FloatScalar rule_state;
  const int64_t* are_overwrites_finite;
  const int64_t* are_indices_valid;

  double* scalars;
  double* clip_factors;
  int64_t* call_increment;
  int64_t* skip_increment;
  float* grad_norm;
  float* new_loss_scale;
  int64_t* new_finite_step_count;
  int64_t* new_has_average;
  double* new_rule_state;

  KO_INLINE bool has(DecisionFlag flag) const { return (flags & flag) != 0; }
};

// Computes a Decision for one rule. `Group` is the set of threads that run it together: thread
// `group.index` takes every `group.size`th entry, and `group.Sum` returns the total to all of them.
template <class Rule, class Group>
class Decider {
 public:
  KO_INLINE Decider(const Decision& decision, Group group)
      : decision_(decision),
        group_(group),
        accumulation_steps_(
            fmax(decision.hyperparameters[Hyperparameter::kGradientAccumulationSteps], 1.0)),
        call_count_(*decision.call_count) {
    const double static_scale = decision.hyperparameters[Hyperparameter::kLossScaleFactor];
    if (decision.loss_scale) {
      unscale_ = 1 / ClampLossScale(*decision.loss_scale);
    } else if (static_scale != 0) {
      unscale_ = 1 / static_scale;
    }
  }

  KO_INLINE void Run() const {
    const bool is_finite = WriteClipFactors() || !decision_.has(kSkipsNonfinite);
    const double global_norm = ComputeGlobalNorm(false);
    if (group_.index != 0) return;
    const bool are_indices_valid = !decision_.are_indices_valid || *decision_.are_indices_valid;
    const bool is_accepted = is_finite && are_indices_valid &&
                             (!decision_.are_overwrites_finite || *decision_.are_overwrites_finite);
    const double accumulated_count = fmod(call_count_, accumulation_steps_) + 1;
    WriteScalars(!is_accepted                               ? kSkip
                 : accumulated_count == accumulation_steps_ ? kUpdate
                                                            : kAccumulate);
    *decision_.call_increment = is_accepted;
    *decision_.skip_increment = !is_accepted;
    *decision_.new_has_average = is_accepted || (decision_.has_average && *decision_.has_average);
    *decision_.grad_norm = ToFloat32(global_norm / accumulated_count);
    WriteLossScale(is_accepted, are_indices_valid);
  }

 private:
  static constexpr double kMaxFloat32 = 0x1.fffffep127;

  // A plain conversion of a finite value beyond the float32 range is undefined behavior.
  static KO_INLINE float ToFloat32(double x) { return x > kMaxFloat32 ? x * 0x1p1000 : x; }

  // A file from stock Keras may hold a scale of zero or infinity.
  KO_INLINE double ClampLossScale(double scale) const {
    const float min_scale = ToFloat32(fabs(decision_.loss_scale_hyperparameters[kMinScale]));
    return fmin(fmax(scale, double{min_scale}), kMaxLossScale);
  }

  // Returns the norm of the unscaled gradient plus its accumulator, or 0 if it was not measured.
  KO_INLINE double GetNorm(int64_t i) const {
    if (!decision_.norms) return 0;
    return decision_.norms[i] * (decision_.has(kUnscalesNorms) ? fabs(unscale_) : 1);
  }

  KO_INLINE double GetGlobalClipNorm(int64_t i) const {
    const int64_t row = decision_.entries[i].option_row;
    if (row < 0 || row >= decision_.option_rows) return 0;
    return decision_.options[row * decision_.option_stride + kGlobalClipNormColumn];
  }

  KO_INLINE double ComputeGlobalNorm(bool covers_only_clipped_entries) const {
    SumOfSquares sum;
    for (int64_t i = group_.index; i < decision_.entry_count; i += group_.size) {
      if (covers_only_clipped_entries && GetGlobalClipNorm(i) == 0) continue;
      const double norm = GetNorm(i);
      sum.AddFloat64([norm](double scale) { return (norm * scale) * (norm * scale); });
    }
    return SumOfSquares{group_.Sum(sum.small), group_.Sum(sum.medium), group_.Sum(sum.large)}
        .GetNorm();
  }

  // As in Keras, a threshold of 0 disables clipping.
  static KO_INLINE double ComputeClipFactor(double norm, double threshold) {
    return norm <= threshold || threshold == 0 ? 1 : threshold / norm;
  }

  // Returns whether the gradient of entry `i` stays finite through unscaling and the rule.
  KO_INLINE bool IsSafe(int64_t i, double clip_factor) const {
    const bool is_float64 = decision_.entries[i].flags & kIsFloat64;
    const double norm = GetNorm(i), max_value = is_float64 ? 0x1.fffffffffffffp1023 : kMaxFloat32;
    if (norm - norm != 0 || (fabs(unscale_) > 1 && norm > max_value)) return false;
    const double clip_value = decision_.hyperparameters[Hyperparameter::kClipvalue];
    const double magnitude = norm / accumulation_steps_ * clip_factor;
    return !Rule::kSquaresGradient ||
           (clip_value > 0 ? fmin(magnitude, clip_value) : magnitude) <= sqrt(max_value);
  }

  // Returns whether every entry is safe.
  KO_INLINE bool WriteClipFactors() const {
    const double global_norm =
        decision_.has(kClipsByGlobalNorm) ? ComputeGlobalNorm(true) / accumulation_steps_ : 0;
    double unsafe_count = 0;
    for (int64_t i = group_.index; i < decision_.entry_count; i += group_.size) {
      double factor = ComputeClipFactor(GetNorm(i) / accumulation_steps_,
                                        decision_.hyperparameters[Hyperparameter::kClipnorm]);
      if (const double threshold = GetGlobalClipNorm(i); threshold != 0) {
        // As in Keras, a global norm that is not finite turns the factor into NaN.
        factor = ComputeClipFactor(global_norm, threshold) + (global_norm - global_norm);
      }
      unsafe_count += !IsSafe(i, factor);
      const bool is_idle = (decision_.entries[i].flags & kIsPlaceholder) && GetNorm(i) == 0;
      decision_.clip_factors[i] = is_idle ? kIdleClipFactor : factor;
    }
    return group_.Sum(unsafe_count) == 0;
  }

  KO_INLINE void WriteScalars(Action action) const {
    const double* hyperparameters = decision_.hyperparameters;
    const double update_number = floor(call_count_ / accumulation_steps_) + 1;
    const double overwrite_frequency = hyperparameters[Hyperparameter::kEmaOverwriteFrequency];
    const bool has_average = decision_.has_average && *decision_.has_average;
    double* scalars = decision_.scalars;
    scalars[kAction] = action;
    scalars[kUnscale] = unscale_;
    scalars[kAccumulationSteps] = accumulation_steps_;
    scalars[kClipValue] = hyperparameters[Hyperparameter::kClipvalue];
    scalars[kLearningRate] = *decision_.learning_rate;
    scalars[kStepCount] = call_count_;
    const double momentum = update_number > 1 ? hyperparameters[Hyperparameter::kEmaMomentum] : 0;
    scalars[kAverageMomentum] = has_average ? momentum : -momentum;
    scalars[kOverwriteWithAverage] =
        overwrite_frequency > 0 && fmod(update_number, overwrite_frequency) == 0;

    const RuleArguments arguments = {scalars + kRuleArguments, *decision_.learning_rate};
    for (int i = 0; i < static_cast<int>(Rule::Argument::kCount); ++i) {
      const int index = Hyperparameter::kRuleHyperparameters + i;
      arguments[i] = index < decision_.hyperparameter_count ? hyperparameters[index]
                                                            : decision_.true_arguments >> i & 1;
    }
    const double old_state = decision_.rule_state.data ? decision_.rule_state.Load() : 0;
    double state = old_state;
    Rule::DeriveArguments(arguments, update_number, state);
    *decision_.new_rule_state = action == kUpdate ? state : old_state;
  }

  KO_INLINE void WriteLossScale(bool is_accepted, bool are_indices_valid) const {
    double scale = decision_.loss_scale ? *decision_.loss_scale : 1;
    uint64_t step_count = decision_.loss_scale ? *decision_.finite_step_count : 0;
    // An invalid index is not an overflow, so it leaves the scale unchanged.
    if (decision_.loss_scale && are_indices_valid) {
      scale = ClampLossScale(scale);
      double growth_steps = decision_.loss_scale_hyperparameters[kDynamicGrowthSteps];
      if (scale < 1) growth_steps = fmin(growth_steps, kGrowthStepsBelowOne);
      const bool grows = static_cast<int64_t>(++step_count) >= growth_steps;
      scale = ClampLossScale(scale * (!is_accepted ? 0.5 : grows ? 2 : 1));
      if (!is_accepted || grows) step_count = 0;
    }
    *decision_.new_loss_scale = scale;
    *decision_.new_finite_step_count = step_count;
  }

  const Decision& decision_;
  const Group group_;
  const double accumulation_steps_, call_count_;
  double unscale_ = 1;
};

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_STEP_DECISION_H_
