#ifndef KERAS_OPT_CUDA_STEP_FACTORS_H_
#define KERAS_OPT_CUDA_STEP_FACTORS_H_

#include "cuda/runtime/launcher.h"
#include "cuda/step/factor_launch.h"

namespace keras_opt::cuda {

// Launches the kernels that precede the update of a factored rule.
class FactorLauncher {
 public:
  // Allocates the scratch memory of `entries`, and points their slots to the factors.
  FactorLauncher(Launcher& launcher, std::vector<Entry>& entries);

  // Updates the moments of the entries [first_entry, end_entry), and writes their factors. They
  // must all have `specialization`.
  void ComputeFactors(const StepLaunch& step, Specialization specialization, int64_t first_entry,
                      int64_t end_entry);

  // Writes `step.trust_ratios`, after ComputeFactors has covered all entries.
  void ComputeTrustRatios(const StepLaunch& step);

 private:
  Launcher& launcher_;
  FactorLaunch launch_ = {};
  std::vector<int64_t> starts_[kFactorKernelCount];
  Program program_ = {};  // That of the last ComputeFactors with any work.
};

}  // namespace keras_opt::cuda

#endif  // KERAS_OPT_CUDA_STEP_FACTORS_H_
