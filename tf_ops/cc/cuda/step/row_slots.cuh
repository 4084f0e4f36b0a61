// The program of a row-wise rule. It adds a kernel that precedes RunChunks, and has the same grid.
#include "cuda/step/chunks.cuh"

namespace keras_opt::cuda {

constexpr bool kIsOneLine = kTraversal == TraversalMode::kFlat || kIsGathered;
constexpr bool kVisitsGradientRows = kTraversal == TraversalMode::kGradientRows || kIsGathered;

// The sums of one thread over its part of a row.
struct RowSums {
  double squares = 0;      // Of the gradient that the rule receives.
  double accumulated = 0;  // Positive if the accumulator has an element that is not zero.
};

// Reads every `stride`th element of `row`, from `column` on. `gradient_row` is negative if a sparse
// gradient omits the row.
KO_DEVICE RowSums SumRow(const Entry& entry, const GradientPreprocessor<Real>& preprocessor,
                         Real unscale, int64_t row, int64_t gradient_row, int64_t column,
                         int stride) {
  const int64_t width = entry.row_width;
  RowSums sums;
  for (; column < width; column += kPerLane * stride) {
    const StridedSpan span = {row * width + column, stride, width - column};
    const StridedSpan gradient_span = {gradient_row * width + column, stride, width - column};
    Tile<Real> g = {}, w = {};
    if (gradient_row >= 0) g = gradient_span.Load<kGradientDType>(entry.gradient);
    if (preprocessor.has_coupled_decay) w = LoadWeight(span, entry.weight, entry.master);
    if (HasFlag(kHasAccumulator)) {
      const Tile<Real> sum = span.Load<kRealDType>(entry.accumulator);
      KO_EACH(i) {
        g[i] = g[i] * unscale + sum[i];
        if (sum[i] != 0) sums.accumulated = 1;
      }
    }
    KO_EACH(i) {
      preprocessor(g[i], w[i]);
      if (span.Contains(i)) sums.squares += double{g[i]} * g[i];
    }
  }
  return sums;
}

// Updates the row slots of the rows that start in the chunk of this thread block.
KO_KERNEL UpdateRowSlots(const StepLaunch launch) {
  const Step& step = launch.step;
  if (*launch.has_invalid_rows || step.scalars[kAction] != kUpdate) return;
  const Chunk chunk = launch.chunks[launch.first_chunk + blockIdx.x];
  Entry entry = *AssumeGlobal(launch.chunks.entries + chunk.entry);
  entry.decay_count = 0;  // Decoupled decay does not affect the gradient.
  const GradientPreprocessor<Real> preprocessor(step, entry, launch.original_indices[chunk.entry]);
  if (!HasFlag(kHasGradient) || preprocessor.is_idle) return;
  const SelectedRule rule(MakeRuleInputs(step, entry, 1));
  const Real unscale = *launch.unscale;

  const int64_t width = entry.row_width;
  const auto get_first_line = [&](int64_t block) {
    return kIsOneLine ? CeilDiv(Min(block * kBlockSize, entry.grid.width), width)
                      : CeilDiv(block, entry.grid.blocks_per_line());
  };
  ThreadGroup group = {1};
  while (group.lanes < kThreadsPerBlock && group.lanes * kPerLane < width) group.lanes *= 2;
  const int64_t end = get_first_line(chunk.end_block);
  for (int64_t first = get_first_line(chunk.first_block); first < end;
       first += kThreadsPerBlock / group.lanes) {
    const int64_t line = first + threadIdx.x / group.lanes;
    int64_t row = line < end ? line : kNoRow, gradient_row = line;
    if (kVisitsGradientRows) {
      if (line < end) row = entry.rows[line];
    } else if (HasFlag(kSparse)) {
      gradient_row = FindGradientRow(entry, line);
    }
    const bool is_writer = row != kNoRow && group.lane() == 0;
    State<Real, kSlots> state = {};
    KO_UNROLL for (int k = 0; k < kMaxSlots; ++k) {
      if (is_writer && kRowSlots >> k & 1) state[k] = LoadElement<kRealDType>(entry.slots[k], row);
    }
    RowSums sums;
    if (row != kNoRow)
      sums = SumRow(entry, preprocessor, unscale, row, gradient_row, group.lane(), group.lanes);
    sums.squares = group.ReduceSum(sums.squares);
    if (HasFlag(kLazy) && HasFlag(kHasAccumulator))
      sums.accumulated = group.ReduceSum(sums.accumulated);
    if (!is_writer || (HasFlag(kLazy) && gradient_row < 0 && sums.accumulated == 0)) continue;
    rule.UpdateRow(Real(sums.squares * (1.0 / width)), state);
    KO_UNROLL for (int k = 0; k < kMaxSlots; ++k) {
      if (kRowSlots >> k & 1) StoreElement<kRealDType>(state[k], entry.slots[k], row);
    }
  }
}

}  // namespace keras_opt::cuda
