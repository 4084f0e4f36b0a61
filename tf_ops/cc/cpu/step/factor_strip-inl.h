// Broadcasts the row or column factors of an entry to the elements of a strip.
#if defined(KERAS_OPT_CPU_STEP_FACTOR_STRIP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_STEP_FACTOR_STRIP_INL_H_
#undef KERAS_OPT_CPU_STEP_FACTOR_STRIP_INL_H_
#else
#define KERAS_OPT_CPU_STEP_FACTOR_STRIP_INL_H_
#endif

#include "core/step/factors.h"
#include "cpu/step/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

// Writes elements `strip` of the array that repeats each of `values` `repeat_count` times.
template <class T>
KO_INLINE void RepeatValues(const T* values, int64_t repeat_count, Strip strip, T* to) {
  values += strip.offset / repeat_count;
  for (int64_t start = 0, end = repeat_count - strip.offset % repeat_count; start < strip.size;
       start = end, end += repeat_count) {
    const Batch<T> value(*values++);
    for (int64_t i = start, n = Min(end, strip.size); i < n; i += value.kCount) value.Store(to + i);
  }
}

// Returns the factor in `slot` for each element of `strip`. The result must not be written. Both
// the factors and `scratch` must have kMaxLanes elements of padding.
template <class T>
HWY_NOINLINE T* LoadFactors(const Entry& entry, int slot, Strip strip, T* scratch) {
  T* factors = static_cast<T*>(entry.slots[slot]);
  if (slot == kRowSlot) {
    if (entry.matrix_columns == 1) return factors + strip.offset;
    RepeatValues(factors, entry.matrix_columns, strip, scratch);
    return scratch;
  }
  if (entry.matrix_columns == 1) {
    RepeatValues(factors, entry.matrix_rows, strip, scratch);
    return scratch;
  }
  MatrixCursor cursor(entry, strip.offset);
  if (cursor.GetRemainingColumns() >= strip.size) return factors + cursor.GetIndex(slot);
  for (int64_t start = 0, n; start < strip.size; start += n) {
    n = Min(cursor.GetRemainingColumns(), strip.size - start);
    const T* from = factors + cursor.GetIndex(slot);
    for (int64_t i = 0; i < n; i += Batch<T>::kCount)
      Batch<T>::Load(from + i).Store(scratch + start + i);
    cursor.Advance(n);
  }
  return scratch;
}

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_STEP_FACTOR_STRIP_INL_H_
