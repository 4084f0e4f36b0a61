// Measure, Decide and Apply on a GPU. All entries with the same specialization share one launch.
#include <map>

#include "core/rules/table.h"
#include "cuda/kernels.h"
#include "cuda/runtime/deferred_errors.h"
#include "cuda/runtime/launcher.h"
#include "cuda/step/factors.h"

namespace keras_opt::cuda {
namespace {

// Apply transfers several times more bytes for each element than Measure, so its chunks are
// smaller.
constexpr int64_t kApplyBlocksPerChunk = 32, kMeasureBlocksPerChunk = 64;
constexpr Program kEntryProgram = {"cuda/step/entries.cuh"};

Specialization GetSpecialization(const Entry& entry, int32_t rule) {
  Specialization specialization = {};
  specialization[kDTypeField] = static_cast<int32_t>(entry.dtype);
  specialization[kRuleField] = rule;
  specialization[kDecayCountField] = entry.decay_count;
  specialization[kFlagsField] = entry.flags & ~kResetsAccumulator;
  specialization[kTraversalField] = static_cast<int32_t>(entry.traversal);
  specialization[kGradientDTypeField] =
      static_cast<int32_t>(entry.has(kHasGradient) ? entry.gradient_dtype : entry.dtype);
  specialization[kSlotDTypeField] = static_cast<int32_t>(entry.slot_dtype);
  specialization[kSlotMaskField] = entry.slot_mask();
  return specialization;
}

// A warp takes one block at a time, so a lazy update packs short rows together. Quantized state is
// excluded, because its blocks and its rounding noise depend on where a row starts.
std::vector<Entry> GatherShortRows(std::vector<Entry> entries) {
  for (Entry& entry : entries) {
    if (entry.traversal != TraversalMode::kGradientRows || entry.row_width >= kBlockSize ||
        entry.has(kRoundStochastically) || entry.is_factored()) {
      continue;
    }
    entry.traversal = TraversalMode::kGatheredRows;
    entry.grid = {1, entry.gradient_rows * entry.row_width};
  }
  return entries;
}

class StepLauncher {
 public:
  StepLauncher(const Gpu& gpu, const std::vector<Entry>& entries, const Step& step,
               const double* unscale, int64_t blocks_per_chunk)
      : launcher_(gpu), count_(entries.size()) {
    std::map<Specialization, std::vector<int64_t>> indices_by_specialization;
    for (int64_t i = 0; i < count_; ++i)
      indices_by_specialization[GetSpecialization(entries[i], step.rule)].push_back(i);
    std::vector<Entry> sorted;
    std::vector<int64_t> original_indices, starts(count_ + 1);
    sorted.reserve(count_);
    for (const auto& [specialization, indices] : indices_by_specialization) {
      for (const int64_t i : indices) sorted.push_back(entries[original_indices.emplace_back(i)]);
    }
    if (kRules[step.rule].is_factored) factors_.emplace(launcher_, sorted);
    chunk_count_ = Chunks::Plan(sorted.data(), count_, blocks_per_chunk, starts.data()).size();
    int64_t first = 0;
    for (const auto& [specialization, indices] : indices_by_specialization) {
      const int64_t end = first + indices.size();
      groups_.push_back({specialization, first, end, starts[first], starts[end]});
      first = end;
    }
    launch_.step = step;
    launch_.unscale = unscale;
    launch_.chunks = {nullptr, nullptr, count_, blocks_per_chunk};
    std::tie(launch_.chunks.entries, launch_.chunks.starts, launch_.original_indices,
             launch_.has_invalid_rows) =
        launcher_.Upload(sorted, starts, original_indices, std::vector<int64_t>{0});
    CheckRows(entries);
  }

  void ComputeTrustRatios() {
    launch_.trust_ratios = launcher_.AllocateScratch<double>(count_);
    launch_.sums =
        launcher_.AllocateScratch<SumOfSquares>(GetSumCount(Pass::kNorms) * chunk_count_);
    RunChunks(Pass::kNorms);
    launcher_.Launch(kEntryProgram, "ReduceTrustRatios", count_, launch_);
  }

  void ComputeFactors() {
    launch_.trust_ratios = launcher_.AllocateScratch<double>(count_);
    for (const Group& group : groups_)
      factors_->ComputeFactors(launch_, group.specialization, group.first_entry, group.end_entry);
    factors_->ComputeTrustRatios(launch_);
  }

  void Run(Pass pass) {
    const bool writes_norms = launch_.step.norms;
    if (writes_norms && !launch_.sums)
      launch_.sums = launcher_.AllocateScratch<SumOfSquares>(chunk_count_);
    RunChunks(pass);
    if (writes_norms) launcher_.Launch(kEntryProgram, "ReduceNorms", count_, launch_);
  }

 private:
  struct Group {
    Specialization specialization;
    int64_t first_entry, end_entry, first_chunk, end_chunk;
  };

  void CheckRows(const std::vector<Entry>& entries) {
    int64_t max_row_count = 0;
    for (const Entry& entry : entries) max_row_count = std::max(max_row_count, entry.gradient_rows);
    if (max_row_count == 0) return;
    launch_.deferred_error = RegisterDeferredError(
        "`rows` must be sorted, unique and in range. Received ", ". That call changed nothing.");
    launcher_.Launch(kEntryProgram, "CheckRows", GetBlockCount(max_row_count), launch_);
  }

  void RunChunks(Pass pass) {
    for (Group group : groups_) {
      group.specialization[kOperationField] = static_cast<int32_t>(pass);
      launch_.first_chunk = group.first_chunk;
      const bool is_rowwise = kRules[launch_.step.rule].row_slots != 0;
      const Program program = {is_rowwise ? "cuda/step/row_slots.cuh" : "cuda/step/chunks.cuh",
                               group.specialization};
      const int64_t chunk_count = group.end_chunk - group.first_chunk;
      if (is_rowwise) launcher_.Launch(program, "UpdateRowSlots", chunk_count, launch_);
      launcher_.Launch(program, "RunChunks", chunk_count, launch_);
    }
  }

  Launcher launcher_;
  const int64_t count_;
  int64_t chunk_count_;
  std::vector<Group> groups_;
  std::optional<FactorLauncher> factors_;
  StepLaunch launch_ = {};
};

}  // namespace

void Measure(const Gpu& gpu, const std::vector<Entry>& entries, const double* unscale,
             double* norms) {
  Step step = {};
  step.norms = norms;
  StepLauncher(gpu, entries, step, unscale, kMeasureBlocksPerChunk).Run(Pass::kMeasure);
}

void Decide(const Gpu& gpu, const Decision& decision) {
  Program program = {"cuda/step/decide.cuh"};
  program.specialization[kDTypeField] = static_cast<int32_t>(DType::kFloat32);
  program.specialization[kRuleField] = decision.rule;
  Launcher(gpu).Launch(program, "Decide", 1, decision);
}

void Apply(const Gpu& gpu, const std::vector<Entry>& entries, const Step& step) {
  StepLauncher run(gpu, GatherShortRows(entries), step, step.scalars + kUnscale,
                   kApplyBlocksPerChunk);
  if (kRules[step.rule].has_trust_ratio) run.ComputeTrustRatios();
  if (kRules[step.rule].is_factored) run.ComputeFactors();
  run.Run(Pass::kApply);
}

// Returns an upper bound on the scratch memory of a Measure or Apply call that traverses all of its
// entries flat. It follows the allocations of StepLauncher.
extern "C" __attribute__((visibility("default"))) int64_t
keras_opt_cuda_get_workspace_bytes(int64_t entry_count, int64_t element_count) {
  constexpr int64_t kEntryBytes = sizeof(Entry) + 2 * sizeof(int64_t) + sizeof(double);
  constexpr int64_t kChunkBytes = GetSumCount(Pass::kNorms) * sizeof(SumOfSquares);
  constexpr int64_t kPaddingBytes = 128;
  const int64_t chunk_count = element_count / (kApplyBlocksPerChunk * kBlockSize) + entry_count;
  return entry_count * kEntryBytes + chunk_count * kChunkBytes + kPaddingBytes;
}

}  // namespace keras_opt::cuda
