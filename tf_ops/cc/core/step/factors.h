// Factored state. A weight is a batch of matrices in its last two axes, and has a second moment r
// for each row and c for each column. The direction of its step is
//
//   u[i, j] = g[i, j] * a[i] * b[j],  with a = 1 / sqrt(r) and b = sqrt(mean(r)) / sqrt(c).
//
// The step size depends on the norm of u, which needs no pass of its own:
//
//   sum(u^2) = sum over j of d[j] * b[j]^2,  with d[j] = sum over i of (g[i, j] * a[i])^2,
//
// and a[i] is known as soon as row i has been read. The update is the ordinary pass of Apply, on a
// copy of the entry whose two slots point to the factors a and b.
#ifndef KERAS_OPT_CORE_STEP_FACTORS_H_
#define KERAS_OPT_CORE_STEP_FACTORS_H_

#include "core/step/step.h"

namespace keras_opt {

enum FactoredSlot { kRowSlot, kColumnSlot };

// The position of an element in the matrices of a factored entry.
class MatrixCursor {
 public:
  KO_INLINE MatrixCursor(const Entry& entry, int64_t element)
      : row_count_(entry.matrix_rows),
        column_count_(entry.matrix_columns),
        row_(element / column_count_),
        column_(element - row_ * column_count_),
        matrix_(row_ / row_count_) {}

  // Returns the index of the element's row or column in `slot`.
  KO_INLINE int64_t GetIndex(int slot) const {
    return slot == kRowSlot ? row_ : matrix_ * column_count_ + column_;
  }

  KO_INLINE int64_t GetRemainingColumns() const { return column_count_ - column_; }

  // `count` must not exceed GetRemainingColumns().
  KO_INLINE void Advance(int64_t count) {
    if ((column_ += count) < column_count_) return;
    column_ = 0;
    if (++row_ == (matrix_ + 1) * row_count_) ++matrix_;
  }

 private:
  const int64_t row_count_, column_count_;
  int64_t row_, column_, matrix_;
};

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_STEP_FACTORS_H_
