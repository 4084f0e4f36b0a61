#ifndef KERAS_OPT_CORE_SPARSE_SPARSE_GRADIENT_H_
#define KERAS_OPT_CORE_SPARSE_SPARSE_GRADIENT_H_

#include "core/call.h"

namespace keras_opt {

// The validated operands of SumRows for one table. The gradients of one call share their dtypes.
struct SparseGradient {
  Buffer values;  // One row for each element of `indices`.
  Buffer indices;
  int64_t row_count;  // The exclusive upper bound of `indices`.
  std::string owner;  // The name of the table in error messages.
  Buffer sums;
  int64_t* rows;

  int64_t width() const { return indices.size > 0 ? values.size / indices.size : 0; }
};

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_SPARSE_SPARSE_GRADIENT_H_
