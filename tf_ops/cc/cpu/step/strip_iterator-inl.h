// Iterates over the strips of a chunk, and loads the gradient of each.
#if defined(KERAS_OPT_CPU_STEP_STRIP_ITERATOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_STEP_STRIP_ITERATOR_INL_H_
#undef KERAS_OPT_CPU_STEP_STRIP_ITERATOR_INL_H_
#else
#define KERAS_OPT_CPU_STEP_STRIP_ITERATOR_INL_H_
#endif

#include "core/step/chunks.h"
#include "cpu/step/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

template <class T>
class StripIterator {
 public:
  KO_INLINE StripIterator(const Entry& entry, Chunk chunk)
      : entry_(entry),
        blocks_per_line_(entry.grid.blocks_per_line()),
        remaining_blocks_(chunk.end_block - chunk.first_block),
        line_(chunk.first_block / blocks_per_line_),
        next_column_(chunk.first_block % blocks_per_line_) {
    if (entry.traversal == TraversalMode::kGradientRows) {
      cursor_ = line_;
    } else if (entry.has(kSparse)) {
      cursor_ = entry.FindRow(entry.traversal == TraversalMode::kFlat
                                  ? chunk.first_block * kBlockSize / entry.row_width
                                  : line_);
    }
  }

  // Advances to the next strip. Returns false at the end of the chunk.
  KO_INLINE bool Advance() {
    if (remaining_blocks_ == 0) return false;
    if (next_column_ == blocks_per_line_) {
      next_column_ = 0;
      ++line_;
    }
    column_ = next_column_;
    const int64_t blocks =
        std::min({kStripSize / kBlockSize, remaining_blocks_, blocks_per_line_ - column_});
    remaining_blocks_ -= blocks;
    next_column_ += blocks;
    row_ = entry_.traversal == TraversalMode::kGradientRows ? entry_.rows[cursor_ = line_] : line_;
    if (row_ == kNoRow) return false;
    const int64_t start = column_ * kBlockSize;
    strip = {row_ * entry_.grid.width + start, Min(blocks * kBlockSize, entry_.grid.width - start),
             row_ * blocks_per_line_ + column_};
    return true;
  }

  // Returns the offset of a later strip, for prefetching.
  KO_INLINE int64_t GetPrefetchOffset() const {
    if (entry_.traversal != TraversalMode::kGradientRows) return strip.offset + kPrefetchElements;
    const int64_t row = entry_.rows[Min(line_ + kPrefetchRows, entry_.gradient_rows - 1)];
    return row == kNoRow ? strip.offset : strip.offset + (row - row_) * entry_.row_width;
  }

  // Returns the gradient of the strip without unscaling it. Rows that a sparse gradient omits are
  // zero.
  KO_INLINE const T* LoadGradient() {
    if (!entry_.has(kSparse)) {
      return LoadBlock(GetAddress(entry_.gradient, entry_.gradient_dtype, strip.offset),
                       entry_.gradient_dtype, strip.size, scratch_);
    }
    const int64_t width = entry_.row_width;
    const int64_t end = strip.offset + strip.size;
    while (GetRowStart(cursor_) <= strip.offset - width) ++cursor_;
    in_gradient_ = GetRowStart(cursor_) < end;
    if (!in_gradient_) return kZeros;
    T* values = static_cast<T*>(const_cast<void*>(entry_.gradient));
    if (const int64_t start = GetRowStart(cursor_); start <= strip.offset && end <= start + width) {
      return LoadBlock(values + cursor_ * width + (strip.offset - start), kDTypeOf<T>, strip.size,
                       scratch_);
    }
    std::fill_n(scratch_, PadToLanes(strip.size), T(0));
    for (int64_t i = cursor_, start; (start = GetRowStart(i)) < end; ++i) {
      const int64_t first = std::max(start, strip.offset);
      std::copy_n(values + i * width + (first - start), Min(start + width, end) - first,
                  scratch_ + (first - strip.offset));
    }
    return scratch_;
  }

  // Returns whether `gradient` stands for a strip that a sparse gradient omits entirely.
  static KO_INLINE bool IsOmitted(const T* gradient) { return gradient == kZeros; }

  // Returns `LoadGradient() * unscale` plus the accumulator.
  KO_INLINE const T* LoadAccumulatedGradient(T unscale) {
    using V = Lanes<T>;
    HWY_ALIGN T staged[kStripSize];
    const T* gradient = LoadGradient();
    const T* sum = LoadBlock<T>(accumulator(), kDTypeOf<T>, strip.size, staged);
    for (int64_t i = 0, n = PadToLanes(strip.size); i < n; i += V::kCount) {
      (V::Load(gradient + i) * unscale + V::Load(sum + i)).Store(scratch_ + i);
    }
    return scratch_;
  }

  // Returns whether a lazy update applies to the row of this strip: either the gradient contains
  // the row, or its accumulator is nonzero from an earlier call. The gradient must be loaded first.
  KO_INLINE bool IsRowTouched() {
    // Only in this traversal mode can a chunk start within a row.
    if (entry_.traversal == TraversalMode::kGradientRows) return true;
    if (column_ == 0) {
      const T* row = accumulator();
      touched_ = in_gradient_ || (entry_.accumulator && std::any_of(row, row + entry_.row_width,
                                                                    [](T x) { return x != 0; }));
    }
    return touched_;
  }

  KO_INLINE T* accumulator() const {
    return entry_.accumulator ? static_cast<T*>(entry_.accumulator) + strip.offset : nullptr;
  }

  Strip strip;

 private:
  static constexpr int64_t kPrefetchElements = 1024;
  static constexpr int64_t kPrefetchRows = 8;
  alignas(64) static constexpr T kZeros[kStripSize] = {};

  KO_INLINE int64_t GetRowStart(int64_t i) const {
    return i < entry_.gradient_rows && entry_.rows[i] != kNoRow ? entry_.rows[i] * entry_.row_width
                                                                : kNoRow;
  }

  alignas(64) T scratch_[kStripSize];
  const Entry& entry_;
  const int64_t blocks_per_line_;
  int64_t remaining_blocks_, line_, next_column_;
  int64_t column_ = 0;
  int64_t row_ = 0;
  int64_t cursor_ = 0;
  bool in_gradient_ = false;
  bool touched_ = false;
};

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_STEP_STRIP_ITERATOR_INL_H_
