#include "cpu/step/factor_pass.h"

#include <utility>

#include "core/step/factors.h"
#include "cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/step/factor_pass.cc"
#include "hwy/foreach_target.h"

#include "cpu/step/strip_iterator-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {
namespace {

// clang-format off
#include "core/rules/operands.inc"
#include "core/rules/adafactor.inc"
// clang-format on

using Operands = FactorPass::Operands;
using Result = FactorPass::Result;

template <class T>
using LaneSums = Lanes<T>[kMaxLanes / Lanes<T>::kCount];

// Returns the sum of `n` values, in an order that does not depend on the vector width.
template <class T>
KO_INLINE double SumValues(const T* values, int64_t n) {
  using V = Lanes<T>;
  const int64_t body = n & -kMaxLanes;
  double total = 0;
  // Short ranges bound the rounding error of the lanes.
  for (int64_t start = 0; start < body; start += kStripSize) {
    LaneSums<T> sums;
    for (int64_t i = start, end = Min(start + kStripSize, body); i < end; i += kMaxLanes) {
#pragma GCC unroll 8
      for (int k = 0; k < kMaxLanes / V::kCount; ++k)
        sums[k] = sums[k] + V::Load(values + i + k * V::kCount);
    }
    total += ReduceLanes(sums);
  }
  for (int64_t i = body; i < n; ++i) total += values[i];
  return total;
}

// Updates the column moments of `matrix` from the sums in `result`, which cover all of its rows.
// Writes its column factors, and adds the squares of its direction to `result`.
template <class T>
HWY_NOINLINE void FinishMatrix(const Operands& operands, int64_t matrix, Result& result) {
  using V = Lanes<T>;
  const Entry& entry = operands.entry;
  const AdafactorMoment<T> moment(MakeRuleInputs(operands.step, entry, 1));
  const int64_t width = entry.matrix_columns, padded_width = PadToLanes(width);
  const T row_count = entry.matrix_rows;
  const V root_mean(sqrt(result.row_moments / entry.matrix_rows));
  T* moments = static_cast<T*>(entry.slots[kColumnSlot]) + matrix * width;
  T* factors = static_cast<T*>(operands.factors[kColumnSlot]) + matrix * width;
  HWY_ALIGN T new_moments[kStripSize];
  for (int64_t start = 0; start < width; start += kStripSize) {
    const int64_t n = Min(kStripSize, width - start);
    T* squares = reinterpret_cast<T*>(result.columns.data()) + start;
    T* directions = squares + padded_width;
    const T* old_moments = LoadBlock(moments + start, kDTypeOf<T>, n, new_moments);
    for (int64_t i = 0; i < PadToLanes(n); i += V::kCount) {
      const V value = moment.Update(V::Load(old_moments + i), V::Load(squares + i) / row_count);
      const V factor = moment.DivideByRoot(root_mean, value);
      value.Store(new_moments + i);
      factor.Store(squares + i);
      (Sqrt(V::Load(directions + i)) * factor).Store(directions + i);
    }
    StoreBlock(new_moments, n, kDTypeOf<T>, moments + start);
    StoreBlock(squares, n, kDTypeOf<T>, factors + start);
    ClearPadding(directions, n);
    AddSquares(directions, n, result.direction);
  }
}

// Prefetches the elements of an array.
class Prefetch {
 public:
  KO_INLINE Prefetch(const void* data, DType dtype)
      : start_(reinterpret_cast<uintptr_t>(data)), width_(GetByteWidth(dtype)) {}

  KO_INLINE Prefetch GetShifted(int64_t offset) const {
    Prefetch shifted = *this;
    shifted.start_ += offset * width_;
    return shifted;
  }

  KO_INLINE void operator()(int64_t index) const {
    __builtin_prefetch(reinterpret_cast<const void*>(start_ + index * width_));
  }

 private:
  uintptr_t start_;  // An integer, because it may lie past the end of the array.
  int64_t width_;
};

// Reads consecutive rows of an entry, in tiles of whole rows that stay in the first-level cache.
template <class T>
class RowReader {
 public:
  KO_INLINE RowReader(const Operands& operands, int64_t first_row, Result& result)
      : operands_(operands),
        entry_(operands.entry),
        width_(entry_.matrix_columns),
        result_(result),
        iterator_(entry_, {0, first_row * width_ / kBlockSize, entry_.grid.blocks()}),
        preprocessor_(operands.step, entry_, operands.index),
        moment_(MakeRuleInputs(operands.step, entry_, 1)),
        weight_prefetch_(entry_.has(kHasMaster) ? Prefetch(entry_.master, DType::kFloat32)
                                                : Prefetch(entry_.weight, entry_.dtype)),
        gradient_prefetch_(entry_.has(kSparse) ? weight_prefetch_
                                               : Prefetch(entry_.gradient, entry_.gradient_dtype)),
        wide_squares_(width_ > kTileSize ? new T[width_ + kMaxLanes] : nullptr),
        squares_(wide_squares_ ? wide_squares_.get() : tile_squares_) {}

  // Reads rows [first_row, end_row) of one matrix, and finishes it if those are all of its rows.
  void ReadRows(int64_t first_row, int64_t end_row) {
    result_.columns.assign(2 * PadToLanes(width_) * sizeof(T), 0);
    result_.row_moments = 0;
    const int64_t rows_per_tile = std::max<int64_t>(kTileSize / width_, 1);
    for (int64_t row = first_row; row < end_row; row += rows_per_tile) {
      const int64_t count = Min(rows_per_tile, end_row - row);
      for (int64_t i = 0; i < count * width_; i += kStripSize)
        SquareStrip({row * width_ + i, Min(kStripSize, count * width_ - i), 0}, squares_ + i);
      if (preprocessor_.is_idle) continue;
      UpdateRowMoments(row, count);
      AddToColumns(row, count);
    }
    if (end_row - first_row == entry_.matrix_rows && !preprocessor_.is_idle)
      FinishMatrix<T>(operands_, first_row / entry_.matrix_rows, result_);
  }

 private:
  using V = Lanes<T>;
  static constexpr int64_t kTileSize = 2 * kStripSize;
  // Outside this range, a float32 sum of squares may have underflowed or overflowed.
  static constexpr T kMinExactSum = 0x1p-80, kMaxExactSum = 0x1p120;

  // Writes the squares of the preprocessed gradient, and sums those of the decayed weight.
  KO_INLINE void SquareStrip(Strip strip, T* squares) {
    iterator_.strip = strip;
    const T* gradient = entry_.accumulator
                            ? iterator_.LoadAccumulatedGradient(operands_.step.scalars[kUnscale])
                            : iterator_.LoadGradient();
    const T* weight = WeightStrip<T>(entry_, entry_.weight, entry_.master, strip, weight_).values;
    const bool is_plain = !preprocessor_.clips_by_value && !preprocessor_.has_coupled_decay &&
                          preprocessor_.decay_count <= 1;
    const auto [gradient_sum, weight_sum] =
        is_plain ? SquareValues<true>(gradient, weight, strip, squares)
                 : SquareValues<false>(gradient, weight, strip, squares);
    result_.weight_squares += weight_sum;
    if (!operands_.step.norms) return;
    if (gradient_sum > kMinExactSum && gradient_sum < kMaxExactSum) {
      result_.gradient.medium += gradient_sum;
    } else {
      AddSquares(gradient, strip.size, result_.gradient);
    }
  }

  // Returns the sums of the squares of the unprocessed gradient and of the decayed weight.
  // `kIsPlain` removes the branches of the preprocessor from the loop.
  template <bool kIsPlain>
  KO_INLINE std::pair<T, T> SquareValues(const T* gradient, const T* weight, Strip strip,
                                         T* squares) const {
    GradientPreprocessor<T> preprocessor = preprocessor_;
    if (kIsPlain) {
      if (preprocessor.decay_count == 0) preprocessor.weight_decay = 0;
      preprocessor.decay_count = 1;
      preprocessor.clips_by_value = preprocessor.has_coupled_decay = false;
    }
    const Prefetch prefetch_weight = weight_prefetch_.GetShifted(strip.offset + kStripSize);
    const Prefetch prefetch_gradient = gradient_prefetch_.GetShifted(strip.offset + kStripSize);
    LaneSums<T> gradient_sums, weight_sums;
    for (int64_t i = 0; i < strip.size; i += kMaxLanes) {
      prefetch_weight(i);
      prefetch_gradient(i);
#pragma GCC unroll 8
      for (int k = 0; k < kMaxLanes / V::kCount; ++k) {
        V g = V::Load(gradient + i + k * V::kCount), w = V::Load(weight + i + k * V::kCount);
        gradient_sums[k] = gradient_sums[k] + g * g;
        preprocessor(g, w);
        (g * g).Store(squares + i + k * V::kCount);
        weight_sums[k] = weight_sums[k] + w * w;
      }
    }
    return {ReduceLanes(gradient_sums), ReduceLanes(weight_sums)};
  }

  KO_INLINE void UpdateRowMoments(int64_t first_row, int64_t count) {
    T* moments = static_cast<T*>(entry_.slots[kRowSlot]) + first_row;
    T* factors = static_cast<T*>(operands_.factors[kRowSlot]) + first_row;
    const T* means = width_ == 1 ? squares_ : row_means_;
    if (width_ > 1) {
      const double scale = 1.0 / width_;
      for (int64_t i = 0; i < count; ++i)
        row_means_[i] = SumValues(squares_ + i * width_, width_) * scale;
    }
    const AdafactorMoment<T> moment = moment_;
    int64_t i = 0;
    for (; i + V::kCount <= count; i += V::kCount) {
      const V value = moment.Update(V::Load(moments + i), V::Load(means + i));
      value.Store(moments + i);
      moment.DivideByRoot(V(1), value).Store(factors + i);
    }
    for (; i < count; ++i) {
      const V value = moment.Update(V(moments[i]), V(means[i]));
      moments[i] = hn::GetLane(value.raw);
      factors[i] = hn::GetLane(moment.DivideByRoot(V(1), value).raw);
    }
    result_.row_moments += SumValues(moments, count);
  }

  // The padding of the column sums receives values of the next row, and is never used.
  KO_INLINE void AddToColumns(int64_t first_row, int64_t count) {
    if (width_ == 1) {
      const T* factors = static_cast<T*>(operands_.factors[kRowSlot]) + first_row;
      T* squares = reinterpret_cast<T*>(result_.columns.data());
      T* directions = squares + PadToLanes(1);
      *squares += SumValues(squares_, count);
      ReadVectors<T>(factors, count, [&](const T* factor, int64_t i) KO_LAMBDA {
        (V::Load(squares_ + i) * (V::Load(factor) * V::Load(factor))).Store(squares_ + i);
      });
      *directions += SumValues(squares_, count);
      return;
    }
    int64_t row = 0;
    for (; row + 2 <= count; row += 2) AddRowsToColumns<2>(first_row, row);
    if (row < count) AddRowsToColumns<1>(first_row, row);
  }

  // Adds `kCount` rows of the tile that starts at `first_row`, from its row `row` on.
  template <int kCount>
  KO_INLINE void AddRowsToColumns(int64_t first_row, int64_t row) {
    using B = Batch<T>;
    const int64_t width = width_;
    if (entry_.has(kSparse) && row_means_[row] == 0 && row_means_[row + kCount - 1] == 0) return;
    const T* factors = static_cast<T*>(operands_.factors[kRowSlot]) + first_row + row;
    const T* values = squares_ + row * width;
    T* squares = reinterpret_cast<T*>(result_.columns.data());
    T* directions = squares + PadToLanes(width);
    const B first_scale(factors[0] * factors[0]);
    const B last_scale(factors[kCount - 1] * factors[kCount - 1]);
    for (int64_t i = 0; i < width; i += B::kCount) {
      B square = B::Load(values + i), direction = square * first_scale;
      if (kCount == 2) {
        const B last = B::Load(values + width + i);
        square = square + last, direction = direction + last * last_scale;
      }
      (B::Load(squares + i) + square).Store(squares + i);
      (B::Load(directions + i) + direction).Store(directions + i);
    }
  }

  alignas(64) T weight_[kStripSize];
  alignas(64) T tile_squares_[kTileSize + kMaxLanes];
  alignas(64) T row_means_[kTileSize / 2];
  const Operands& operands_;
  const Entry& entry_;
  const int64_t width_;
  Result& result_;
  StripIterator<T> iterator_;
  const GradientPreprocessor<T> preprocessor_;
  const AdafactorMoment<T> moment_;
  const Prefetch weight_prefetch_, gradient_prefetch_;
  const std::unique_ptr<T[]> wide_squares_;
  T* const squares_;
};

template <class T>
void RunFactorTaskAs(const Operands& operands, int64_t task, Result& result) {
  const Entry& entry = operands.entry;
  const int64_t height = entry.matrix_rows, parts = operands.tasks_per_matrix;
  int64_t first = task * operands.rows_per_task, limit = entry.size / entry.matrix_columns;
  if (parts > 1) {
    first = task / parts * height + task % parts * operands.rows_per_task;
    limit = (task / parts + 1) * height;
  }
  const int64_t end = Min(first + operands.rows_per_task, limit);
  RowReader<T> reader(operands, first, result);
  for (int64_t row = first; row < end; row += height) reader.ReadRows(row, Min(row + height, end));
}

void RunFactorTask(const Operands& operands, int64_t task, Result& result) {
  (operands.entry.dtype == DType::kFloat64 ? RunFactorTaskAs<double>
                                           : RunFactorTaskAs<float>)(operands, task, result);
}

// Adds the `results` of the tasks of `matrix` to the first, in order, and finishes the matrix.
template <class T>
void MergeTasks(const Operands& operands, int64_t matrix, Result* results) {
  using V = Lanes<T>;
  T* totals = reinterpret_cast<T*>(results->columns.data());
  const int64_t count = results->columns.size() / sizeof(T);
  for (const Result* task = results + 1; task < results + operands.tasks_per_matrix; ++task) {
    const T* sums = reinterpret_cast<const T*>(task->columns.data());
    for (int64_t i = 0; i < count; i += V::kCount)
      (V::Load(totals + i) + V::Load(sums + i)).Store(totals + i);
    results->row_moments += task->row_moments;
  }
  FinishMatrix<T>(operands, matrix, *results);
}

double FinishFactorPass(const Operands& operands, std::vector<Result>& results) {
  const Step& step = operands.step;
  const Entry& entry = operands.entry;
  const int64_t parts = operands.tasks_per_matrix;
  if (parts > 1 && !GradientPreprocessor<float>(step, entry, operands.index).is_idle) {
    for (size_t task = 0; task < results.size(); task += parts) {
      (entry.dtype == DType::kFloat64 ? MergeTasks<double>
                                      : MergeTasks<float>)(operands, task / parts, &results[task]);
    }
  }
  Result total;
  for (Result& result : results) {
    total.gradient += result.gradient;
    total.direction += result.direction;
    total.weight_squares += result.weight_squares;
    // The next entry reuses this memory while it is in the cache.
    result.columns = std::vector<char>();
  }
  if (step.norms) {
    step.norms[operands.index] =
        UnscaleNorm(entry, total.gradient.GetNorm(), step.scalars[kUnscale]);
  }
  return AdafactorDefaults::ComputeTrustRatio(
      MakeRuleInputs(step, entry, 1),
      {entry.size, sqrt(total.weight_squares), total.direction.GetNorm()});
}

}  // namespace
}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keras_opt::cpu {
namespace {

HWY_EXPORT(RunFactorTask);
HWY_EXPORT(FinishFactorPass);

constexpr int64_t kElementsPerTask = 1 << 16;
// The lower bound amortizes the column sums of a task. The upper one bounds their rounding error.
constexpr int64_t kMinRowsPerTask = 64, kMaxRowsPerTask = 4096;

}  // namespace

FactorPass::FactorPass(const Step& step, const Entry& entry, int64_t index)
    : operands_{step, entry, index, {}, 0, 0}, update_entry_(entry) {
  if (!entry.has(kHasGradient) || entry.size == 0) return;
  operands_.entry.traversal = TraversalMode::kFlat;
  operands_.entry.grid = {1, entry.size};

  const int64_t height = entry.matrix_rows, width = entry.matrix_columns;
  const int64_t matrix_count = entry.size / width / height;
  const int64_t max_rows = std::clamp(kElementsPerTask / width, kMinRowsPerTask, kMaxRowsPerTask);
  operands_.tasks_per_matrix = CeilDiv(height, max_rows);
  if (operands_.tasks_per_matrix > 1) {
    operands_.rows_per_task = CeilDiv(height, operands_.tasks_per_matrix);
    operands_.tasks_per_matrix = CeilDiv(height, operands_.rows_per_task);
    results_.resize(matrix_count * operands_.tasks_per_matrix);
  } else {
    const int64_t matrices_per_task = CeilDiv(kElementsPerTask, height * width);
    operands_.rows_per_task = matrices_per_task * height;
    results_.resize(CeilDiv(matrix_count, matrices_per_task));
  }

  const DType dtype = GetComputeType(entry.dtype);
  const int64_t padded_row_count = matrix_count * height + HWY_NAMESPACE::kMaxLanes;
  const int64_t padded_column_count = matrix_count * width + HWY_NAMESPACE::kMaxLanes;
  factors_.reset(new char[(padded_row_count + padded_column_count) * GetByteWidth(dtype)]);
  update_entry_.slots[kRowSlot] = operands_.factors[kRowSlot] = factors_.get();
  update_entry_.slots[kColumnSlot] = operands_.factors[kColumnSlot] =
      GetAddress(factors_.get(), dtype, padded_row_count);
}

void FactorPass::RunTask(int64_t task) {
  HWY_DYNAMIC_DISPATCH(RunFactorTask)(operands_, task, results_[task]);
}

double FactorPass::Finish() { return HWY_DYNAMIC_DISPATCH(FinishFactorPass)(operands_, results_); }

}  // namespace keras_opt::cpu
#endif  // HWY_ONCE
