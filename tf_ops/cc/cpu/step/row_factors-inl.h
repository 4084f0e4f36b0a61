// Updates the row slots of a row-wise rule, in the same pass as the weight.
#if defined(KERAS_OPT_CPU_STEP_ROW_FACTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_STEP_ROW_FACTORS_INL_H_
#undef KERAS_OPT_CPU_STEP_ROW_FACTORS_INL_H_
#else
#define KERAS_OPT_CPU_STEP_ROW_FACTORS_INL_H_
#endif

#include "cpu/step/factor_strip-inl.h"
#include "cpu/step/rule-inl.h"
#include "cpu/step/strip_iterator-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

// Follows the strips of one chunk, which starts at a row. A row's slots are updated with the strip
// in which it starts, before any of its elements has been written.
template <class T>
class RowFactors {
 public:
  KO_INLINE RowFactors(const Entry& entry, Chunk chunk, const AnyRule<T>& rule,
                       const GradientPreprocessor<T>& preprocessor, T unscale)
      : entry_(entry),
        rule_(rule),
        preprocessor_(preprocessor),
        unscale_(unscale),
        lookahead_(entry, chunk) {}

  // The factor of each element of the last strip.
  KO_INLINE T* factors() { return elements_; }

  // Advances to the strip of `iterator`, which has `gradient` and `weight`.
  HWY_NOINLINE void Update(const StripIterator<T>& iterator, const T* gradient, const T* weight) {
    if (entry_.traversal == TraversalMode::kGradientRows) Prefetch(iterator.GetPrefetchOffset());
    const Strip strip = iterator.strip;
    const int64_t width = entry_.row_width, first_row = CeilDiv(strip.offset, width);
    // The number of leading elements that belong to a row of the previous strip.
    const int64_t head_size = first_row * width - strip.offset;
    const int64_t count = head_size < strip.size ? CeilDiv(strip.size - head_size, width) : 0;
    T* const new_rows = row_values_ + kMaxLanes;
    new_rows[-1] = last_factor_;
    if (count > 0) {
      const int64_t last_start = head_size + (count - 1) * width;
      const double scale = 1.0 / width;
      double last_sum = 0;
      if (iterator.IsOmitted(gradient) && !preprocessor_.has_coupled_decay) {
        std::fill_n(new_rows, count, T(0));
      } else {
        Preprocess(gradient, weight, strip.size);
        for (int64_t i = 0; i + 1 < count; ++i) {
          new_rows[i] = SumRowSquares(elements_ + head_size + i * width, width) * scale;
        }
        last_sum = SumRowSquares(elements_ + last_start, strip.size - last_start);
      }
      const int64_t end = strip.offset + last_start + width;
      for (int64_t offset = strip.offset + strip.size; offset < end; offset += kStripSize) {
        last_sum += ReadSquares({offset, Min(kStripSize, end - offset), 0});
      }
      new_rows[count - 1] = last_sum * scale;
      rule_.UpdateRows(entry_, first_row, count, new_rows);
      last_factor_ = new_rows[count - 1];
    }
    const Strip relative = {head_size > 0 ? width - head_size : 0, strip.size, 0};
    RepeatValues(new_rows - (head_size > 0), width, relative, elements_);
  }

 private:
  using V = Lanes<T>;

  KO_INLINE void Prefetch(int64_t offset) const {
    const int64_t row = offset / entry_.row_width;
    for (int k = 0; k < kMaxSlots; ++k) {
      if (entry_.is_row_slot(k)) __builtin_prefetch(static_cast<T*>(entry_.slots[k]) + row);
    }
  }

  static KO_INLINE double SumRowSquares(const T* values, int64_t n) {
    const int64_t body = n & -kMaxLanes;
    double sum = body > 0 ? SumSquares(values, body, 1) : 0;
    for (int64_t i = body; i < n; ++i) sum += double{values[i]} * values[i];
    return sum;
  }

  // Writes the gradient that the rule receives to `elements_`.
  KO_INLINE void Preprocess(const T* gradient, const T* weight, int64_t size) {
    // A local copy lets the compiler assume that no store aliases it.
    const GradientPreprocessor<T> preprocessor = preprocessor_;
    for (int64_t i = 0; i < size; i += V::kCount) {
      V g = V::Load(gradient + i), w = V::Load(weight + i);
      preprocessor(g, w);
      g.Store(elements_ + i);
    }
  }

  // Returns the sum of the squared gradient over a part of a row that follows the current strip.
  HWY_NOINLINE double ReadSquares(Strip strip) {
    lookahead_.strip = strip;
    const T* gradient = entry_.accumulator ? lookahead_.LoadAccumulatedGradient(unscale_)
                                           : lookahead_.LoadGradient();
    // Without coupled decay, the weight does not affect the result.
    const T* weight = gradient;
    if (preprocessor_.has_coupled_decay) {
      weight = WeightStrip<T>(entry_, entry_.weight, entry_.master, strip, elements_).values;
    }
    Preprocess(gradient, weight, strip.size);
    return SumRowSquares(elements_, strip.size);
  }

  alignas(64) T elements_[kStripSize + kMaxLanes];
  // The mean square of each row that starts in a strip, and then its factor.
  alignas(64) T row_values_[kMaxLanes + kStripSize];
  const Entry& entry_;
  const AnyRule<T>& rule_;
  const GradientPreprocessor<T>& preprocessor_;
  const T unscale_;
  StripIterator<T> lookahead_;
  T last_factor_ = 0;
};

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_STEP_ROW_FACTORS_INL_H_
