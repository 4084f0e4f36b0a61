#include "cuda/step/factors.h"

#include <algorithm>

namespace keras_opt::cuda {
namespace {

constexpr const char* kKernelNames[] = {"UpdateRows", "SumColumns", "UpdateColumns"};
constexpr int64_t kAlignment = 16;

// The division of a batch of matrices between threads, and the scratch memory that it requires.
struct FactorLayout {
  FactorLayout(int64_t matrix_count, int64_t height, int64_t width)
      : row_count(matrix_count * height),
        column_count(matrix_count * width),
        // One thread sums a slice, and one the slices, so the root balances their latencies.
        rows_per_slice(std::max<int64_t>(64, sqrt(height))),
        slice_count(CeilDiv(height, rows_per_slice)),
        total_slice_count(matrix_count * slice_count) {
    // A thread loads 8 elements at a time. Only a very long row has more than one warp.
    const int64_t max_threads = width > 8192 ? kThreadsPerBlock : 32;
    while (threads_per_row < max_threads && 8 * threads_per_row < width) threads_per_row *= 2;
    block_counts[kUpdateRows] = CeilDiv(row_count * threads_per_row, kThreadsPerBlock);
    block_counts[kSumColumns] = CeilDiv(column_count * slice_count, kThreadsPerBlock);
    block_counts[kUpdateColumns] = CeilDiv(column_count, kThreadsPerBlock);
  }

  // Calls `allocate(bytes)` for each scratch array, and assigns the results to the entries.
  template <class Allocate>
  void AssignArrays(Entry& entry, FactorEntry& state, Allocate allocate) const {
    const int64_t width = GetByteWidth(GetComputeType(entry.dtype));
    entry.slots[kRowSlot] = allocate(row_count * width);
    entry.slots[kColumnSlot] = allocate(column_count * width);
    state.gradient_offsets =
        static_cast<int64_t*>(allocate(entry.has(kSparse) ? row_count * sizeof(int64_t) : 0));
    state.column_sums = allocate(2 * column_count * slice_count * width);
    state.row_moment_sums = static_cast<double*>(allocate(total_slice_count * sizeof(double)));
  }

  int64_t GetScratchBytes(Entry entry) const {
    FactorEntry state;
    int64_t total = 0;
    AssignArrays(entry, state, [&](int64_t bytes) -> void* {
      total += CeilDiv(bytes, kAlignment) * kAlignment;
      return nullptr;
    });
    return total;
  }

  int64_t row_count, column_count, rows_per_slice, slice_count, total_slice_count;
  int64_t threads_per_row = 1;
  int64_t block_counts[kFactorKernelCount];
};

FactorLayout CreateLayout(const Entry& entry) {
  if (!entry.has(kHasGradient) || entry.size == 0) return {0, 1, 1};
  return {entry.size / entry.matrix_rows / entry.matrix_columns, entry.matrix_rows,
          entry.matrix_columns};
}

}  // namespace

FactorLauncher::FactorLauncher(Launcher& launcher, std::vector<Entry>& entries)
    : launcher_(launcher) {
  int64_t scratch_bytes = 0;
  for (const Entry& entry : entries) scratch_bytes += CreateLayout(entry).GetScratchBytes(entry);
  char* next = launcher.AllocateScratch<char>(scratch_bytes);
  std::vector<FactorEntry> states;
  for (std::vector<int64_t>& starts : starts_) starts.push_back(0);
  for (Entry& entry : entries) {
    const FactorLayout layout = CreateLayout(entry);
    FactorEntry& state = states.emplace_back();
    std::copy_n(entry.slots, 2, state.moments);
    state.rows_per_slice = layout.rows_per_slice;
    state.slice_count = layout.slice_count;
    state.threads_per_row = layout.threads_per_row;
    layout.AssignArrays(entry, state, [&](int64_t bytes) -> void* {
      return std::exchange(next, next + CeilDiv(bytes, kAlignment) * kAlignment);
    });
    for (int k = 0; k < kFactorKernelCount; ++k)
      starts_[k].push_back(starts_[k].back() + layout.block_counts[k]);
  }
  std::tie(launch_.entries, launch_.starts[0], launch_.starts[1], launch_.starts[2]) =
      launcher.Upload(states, starts_[0], starts_[1], starts_[2]);
  launch_.weight_squares = launcher.AllocateScratch<double>(starts_[kUpdateRows].back());
  launch_.direction_squares = launcher.AllocateScratch<double>(starts_[kUpdateColumns].back());
}

void FactorLauncher::ComputeFactors(const StepLaunch& step, Specialization specialization,
                                    int64_t first_entry, int64_t end_entry) {
  if (starts_[kUpdateRows][first_entry] == starts_[kUpdateRows][end_entry]) return;
  program_ = {"cuda/step/factors.cuh", specialization};
  launch_.base = step;
  for (int k = 0; k < kFactorKernelCount; ++k) {
    launch_.first_block = starts_[k][first_entry];
    launcher_.Launch(program_, kKernelNames[k], starts_[k][end_entry] - launch_.first_block,
                     launch_);
  }
}

void FactorLauncher::ComputeTrustRatios(const StepLaunch& step) {
  if (!program_.file) return;
  launch_.base = step;
  launcher_.Launch(program_, "ReduceFactoredTrustRatios", step.chunks.entry_count, launch_);
}

// Returns an upper bound on the scratch memory that FactorLauncher adds for one dense entry.
extern "C" __attribute__((visibility("default"))) int64_t keras_opt_cuda_get_factor_workspace_bytes(
    int64_t matrix_count, int64_t height, int64_t width, int64_t element_bytes) {
  const FactorLayout layout(matrix_count, height, width);
  Entry entry = {};
  entry.dtype = element_bytes == 8 ? DType::kFloat64 : DType::kFloat32;
  const int64_t word_count = 2 * kFactorKernelCount + layout.block_counts[kUpdateRows] +
                             layout.block_counts[kUpdateColumns];
  constexpr int64_t kAllocationCount = 4;
  return layout.GetScratchBytes(entry) + sizeof(FactorEntry) + word_count * sizeof(double) +
         kAllocationCount * kAlignment;
}

}  // namespace keras_opt::cuda
