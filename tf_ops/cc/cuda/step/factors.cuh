// The kernels that precede the update of a factored rule, for the entries that KO_SPECIALIZATION
// describes. core/step/factors.h has the formulas. Rows and columns have separate passes, so that
// each has coalesced loads and enough threads for any shape.
#include "cuda/step/chunks.cuh"
#include "cuda/step/factor_launch.h"

namespace keras_opt::cuda {

KO_DEVICE bool IsUpdateStep(const FactorLaunch& launch) {
  return launch.base.step.scalars[kAction] == kUpdate && !*launch.base.has_invalid_rows;
}

// The entry of this thread block in `kernel`.
struct FactorTask {
  KO_DEVICE FactorTask(const FactorLaunch& launch, FactorKernel kernel)
      : block(launch.first_block + blockIdx.x),
        index(LowerBound(launch.starts[kernel], launch.base.chunks.entry_count, block + 1) - 1),
        thread((block - launch.starts[kernel][index]) * kThreadsPerBlock + threadIdx.x),
        entry(*AssumeGlobal(launch.base.chunks.entries + index)),
        state(*AssumeGlobal(launch.entries + index)),
        preprocessor(launch.base.step, entry, launch.base.original_indices[index]),
        moment(MakeRuleInputs(launch.base.step, entry, 1)),
        unscale(*launch.base.unscale) {}

  // Turns the loaded gradient `g` into the squares of the preprocessed one, and decays `w`.
  KO_DEVICE void ComputeSquares(StridedSpan span, Tile<Real>& g, Tile<Real>& w) const {
    if (HasFlag(kHasAccumulator)) {
      const Tile<Real> sum = span.Load<kRealDType>(entry.accumulator);
      KO_EACH(i) g[i] = g[i] * unscale + sum[i];
    }
    // A compile-time bound removes a loop for each element.
    GradientPreprocessor<Real> bounded = preprocessor;
    bounded.decay_count = bounded.decay_count > 0 ? kDecayCount : 0;
    KO_EACH(i) {
      bounded(g[i], w[i]);
      g[i] = g[i] * g[i];
    }
  }

  const int64_t block, index;
  const int64_t thread;  // The index of this thread among those of the entry.
  const Entry entry;
  const FactorEntry state;
  const GradientPreprocessor<Real> preprocessor;
  const AdafactorMoment<Real> moment;
  const Real unscale;
};

// Returns the offset in a sparse gradient of the weight's `element`, or -1 if it has none.
KO_DEVICE int64_t FindGradientOffset(const Entry& entry, int64_t element) {
  const int64_t row = element / entry.row_width, found = entry.FindRow(row);
  if (found == entry.gradient_rows || entry.rows[found] != row) return -1;
  return element + (found - row) * entry.row_width;
}

// Updates the row moments and writes the row factors, with `threads_per_row` threads for each.
KO_KERNEL UpdateRows(const FactorLaunch launch) {
  if (!IsUpdateStep(launch)) return;
  const FactorTask task(launch, kUpdateRows);
  const Entry& entry = task.entry;
  const ThreadGroup group = {static_cast<int>(task.state.threads_per_row)};
  const int64_t width = entry.matrix_columns, row = task.thread / group.lanes, start = row * width;
  const bool has_row = start < entry.size && !task.preprocessor.is_idle;
  const int64_t gradient_start =
      HasFlag(kSparse) && has_row ? FindGradientOffset(entry, start) : start;
  const bool is_writer = has_row && group.lane() == 0;
  const Real old_moment =
      is_writer ? LoadElement<kRealDType>(task.state.moments[kRowSlot], row) : 0;
  double gradient_squares = 0, weight_squares = 0;
  for (int64_t j = group.lane(); has_row && j < width; j += kPerLane * group.lanes) {
    const StridedSpan span = {start + j, group.lanes, width - j};
    Tile<Real> g = StridedSpan{gradient_start + j, span.stride, gradient_start < 0 ? 0 : span.limit}
                       .Load<kGradientDType>(entry.gradient);
    Tile<Real> w = LoadWeight(span, entry.weight, entry.master);
    task.ComputeSquares(span, g, w);
    Real gradient_sum = 0, weight_sum = 0;
    KO_EACH(i) gradient_sum += g[i], weight_sum += w[i] * w[i];
    gradient_squares += gradient_sum, weight_squares += weight_sum;
  }
  gradient_squares = group.ReduceSum(gradient_squares);
  if (is_writer) {
    const Real moment = task.moment.Update(old_moment, Real(gradient_squares) / Real(width));
    StoreElement<kRealDType>(moment, task.state.moments[kRowSlot], row);
    StoreElement<kRealDType>(task.moment.DivideByRoot(Real(1), moment), entry.slots[kRowSlot], row);
    if (HasFlag(kSparse)) task.state.gradient_offsets[row] = gradient_start;
  }
  weight_squares = ThreadGroup().ReduceSum(weight_squares);
  if (threadIdx.x == 0) launch.weight_squares[task.block] = weight_squares;
}

// Writes `column_sums` and `row_moment_sums`, with one thread for each column of each slice.
KO_KERNEL SumColumns(const FactorLaunch launch) {
  if (!IsUpdateStep(launch)) return;
  const FactorTask task(launch, kSumColumns);
  const Entry& entry = task.entry;
  const FactorEntry& state = task.state;
  const int64_t width = entry.matrix_columns, slice = task.thread / width;
  const int64_t column = task.thread - slice * width, matrix = slice / state.slice_count;
  const int64_t first_row =
      matrix * entry.matrix_rows + (slice - matrix * state.slice_count) * state.rows_per_slice;
  if (first_row * width >= entry.size || task.preprocessor.is_idle) return;
  const int64_t end_row = Min(first_row + state.rows_per_slice, (matrix + 1) * entry.matrix_rows);
  Real squares = 0, directions = 0;
  double row_moments = 0;
  for (int64_t row = first_row; row < end_row; row += kPerLane) {
    const StridedSpan rows = {row, 1, end_row - row};
    const StridedSpan span = {row * width + column, width, rows.limit * width};
    Tile<Real> g, w = {}, moments = {};
    if (HasFlag(kSparse)) {
      const Tile<int64_t> offsets = rows.Read<int64_t>(state.gradient_offsets);
      KO_EACH(i) {
        const bool is_present = rows.Contains(i) && offsets[i] >= 0;
        g[i] = is_present ? LoadElement<kRealDType>(entry.gradient, offsets[i] + column) : 0;
      }
    } else {
      g = span.Load<kGradientDType>(entry.gradient);
    }
    const Tile<Real> factors = rows.Load<kRealDType>(entry.slots[kRowSlot]);
    if (column == 0) moments = rows.Load<kRealDType>(state.moments[kRowSlot]);
    if (task.preprocessor.has_coupled_decay) w = LoadWeight(span, entry.weight, entry.master);
    task.ComputeSquares(span, g, w);
    Real moment_sum = 0;
    KO_EACH(i) {
      squares += g[i];
      directions += g[i] * (factors[i] * factors[i]);
      moment_sum += moments[i];
    }
    row_moments += moment_sum;
  }
  StoreElement<kRealDType>(squares, state.column_sums, 2 * slice * width + column);
  StoreElement<kRealDType>(directions, state.column_sums, (2 * slice + 1) * width + column);
  if (column == 0) state.row_moment_sums[slice] = row_moments;
}

// Updates the column moments and writes the column factors, with one thread for each.
KO_KERNEL UpdateColumns(const FactorLaunch launch) {
  if (!IsUpdateStep(launch)) return;
  const FactorTask task(launch, kUpdateColumns);
  const Entry& entry = task.entry;
  const FactorEntry& state = task.state;
  const int64_t width = entry.matrix_columns, height = entry.matrix_rows;
  const int64_t matrix = task.thread / width, column = task.thread - matrix * width;
  double direction_squares = 0;
  if (matrix * height * width < entry.size && !task.preprocessor.is_idle) {
    double squares = 0, directions = 0, row_moments = 0;
    _Pragma("unroll 8") for (int64_t i = 0; i < state.slice_count; ++i) {
      const int64_t slice = matrix * state.slice_count + i;
      squares += LoadElement<kRealDType>(state.column_sums, 2 * slice * width + column);
      directions += LoadElement<kRealDType>(state.column_sums, (2 * slice + 1) * width + column);
      row_moments += AssumeGlobal(state.row_moment_sums)[slice];
    }
    const Real moment = task.moment.Update(
        LoadElement<kRealDType>(state.moments[kColumnSlot], task.thread), Real(squares / height));
    const Real factor = task.moment.DivideByRoot(Sqrt(Real(row_moments / height)), moment);
    StoreElement<kRealDType>(moment, state.moments[kColumnSlot], task.thread);
    StoreElement<kRealDType>(factor, entry.slots[kColumnSlot], task.thread);
    direction_squares = directions * factor * factor;
  }
  direction_squares = ThreadGroup().ReduceSum(direction_squares);
  if (threadIdx.x == 0) launch.direction_squares[task.block] = direction_squares;
}

// Returns to thread 0 the root of the `sums` of the thread blocks of entry `blockIdx.x`.
KO_DEVICE double ReduceBlockNorm(const double* sums, const int64_t* starts) {
  double sum = 0;
  _Pragma("unroll 4") for (int64_t i = starts[blockIdx.x] + threadIdx.x; i < starts[blockIdx.x + 1];
                           i += kThreadsPerBlock) {
    sum += sums[i];
  }
  return sqrt(ThreadGroup().ReduceSum(sum));
}

// Has one thread block for each entry of any specialization.
KO_KERNEL ReduceFactoredTrustRatios(const FactorLaunch launch) {
  if (!IsUpdateStep(launch)) return;
  const Entry& entry = launch.base.chunks.entries[blockIdx.x];
  const TrustRatioNorms norms = {
      entry.size, ReduceBlockNorm(launch.weight_squares, launch.starts[kUpdateRows]),
      ReduceBlockNorm(launch.direction_squares, launch.starts[kUpdateColumns])};
  if (threadIdx.x > 0) return;
  launch.base.trust_ratios[blockIdx.x] =
      SelectedRule::ComputeTrustRatio(MakeRuleInputs(launch.base.step, entry, 1), norms);
}

}  // namespace keras_opt::cuda
