#ifndef KERAS_OPT_CPU_SPARSE_SUM_ROWS_H_
#define KERAS_OPT_CPU_SPARSE_SUM_ROWS_H_

#include "core/sparse/sparse_gradient.h"

namespace keras_opt::cpu {

// For each gradient, sums the rows of `values` that share an index, in input order. `rows` receives
// the sorted unique indices, padded with kNoRow, and `sums` receives their sums, padded with zeros.
// An index outside [0, row_count) throws std::invalid_argument with a message that names `owner`.
void SumRows(const ThreadPool& thread_pool, const std::vector<SparseGradient>& gradients);

}  // namespace keras_opt::cpu

#endif  // KERAS_OPT_CPU_SPARSE_SUM_ROWS_H_
