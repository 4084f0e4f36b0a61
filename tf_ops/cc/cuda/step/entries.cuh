// The kernels that run before and after a pass of a step. They are not specialized for an entry.
#include "cuda/runtime/threads.cuh"

namespace keras_opt::cuda {

// Reduces sum `sum_index` of `pass` over the chunks of entry `blockIdx.x`. Thread 0 receives the
// norm.
KO_DEVICE double ReduceEntryNorm(const StepLaunch& launch, Pass pass, ChunkSum sum_index) {
  const int64_t* starts = launch.chunks.starts + blockIdx.x;
  SumOfSquares sum;
  _Pragma("unroll 4") for (int64_t i = starts[0] + threadIdx.x; i < starts[1];
                           i += kThreadsPerBlock) {
    sum += launch.sums[i * GetSumCount(pass) + sum_index];
  }
  return ThreadGroup()
      .ReduceSum(sum, launch.chunks.entries[blockIdx.x].dtype == DType::kFloat64)
      .GetNorm();
}

KO_KERNEL ReduceNorms(const StepLaunch launch) {
  const double norm = ReduceEntryNorm(launch, Pass::kMeasure, kGradientSum);
  if (threadIdx.x > 0) return;
  launch.step.norms[launch.original_indices[blockIdx.x]] =
      UnscaleNorm(launch.chunks.entries[blockIdx.x], norm, *launch.unscale);
}

KO_KERNEL ReduceTrustRatios(const StepLaunch launch) {
  const double weight = ReduceEntryNorm(launch, Pass::kNorms, kWeightSum);
  const double direction = ReduceEntryNorm(launch, Pass::kNorms, kDirectionSum);
  if (threadIdx.x > 0) return;
  const Entry& entry = launch.chunks.entries[blockIdx.x];
  launch.trust_ratios[blockIdx.x] = ComputeTrustRatio(
      launch.step.rule, MakeRuleInputs(launch.step, entry, 1), {entry.size, weight, direction});
}

// Validates the row indices. Each thread block checks the same range of indices in every entry.
KO_KERNEL CheckRows(const StepLaunch launch) {
  for (int64_t index = 0; index < launch.chunks.entry_count; ++index) {
    const Entry& entry = launch.chunks.entries[index];
    ForEach(entry.gradient_rows, [&](int64_t i) {
      const int64_t row = entry.rows[i], previous = i > 0 ? entry.rows[i - 1] : -1;
      if (row == kNoRow || (previous < row && row < entry.row_count)) return;
      *launch.has_invalid_rows = 1;
      // SumRows has already recorded an error for kInvalidRow, with the name of the variable.
      if (i > 0 || row != kInvalidRow) SetDeferredError(launch.deferred_error, row);
    });
  }
}

}  // namespace keras_opt::cuda
