// The arguments of the kernels in factors.cuh. The host and the device both compile this header.
#ifndef KERAS_OPT_CUDA_STEP_FACTOR_LAUNCH_H_
#define KERAS_OPT_CUDA_STEP_FACTOR_LAUNCH_H_

#include "core/step/factors.h"
#include "cuda/runtime/arguments.h"

namespace keras_opt::cuda {

// The kernels that run for each specialization, in order.
enum FactorKernel { kUpdateRows, kSumColumns, kUpdateColumns, kFactorKernelCount };

// The state and scratch memory of one entry. Arrays without a type have the compute type.
struct FactorEntry {
  void* moments[2];  // Indexed by FactoredSlot.
  // For a sparse gradient, the offset of each matrix row in it. It is negative for an omitted row.
  int64_t* gradient_offsets;
  // A slice is a range of the rows of one matrix.
  void* column_sums;        // [matrices, slices, 2, columns]: the sums of g^2, and d.
  double* row_moment_sums;  // [matrices, slices]
  int64_t rows_per_slice, slice_count;
  int64_t threads_per_row;
};

struct FactorLaunch {
  StepLaunch base;             // The slots of its entries point to the factors.
  const FactorEntry* entries;  // In the order of `base.chunks.entries`.
  // For each kernel, the first thread block of each entry, followed by the total count.
  const int64_t* starts[kFactorKernelCount];
  int64_t first_block;
  double* weight_squares;     // One sum for each thread block of UpdateRows.
  double* direction_squares;  // One sum for each thread block of UpdateColumns.
};

}  // namespace keras_opt::cuda

#endif  // KERAS_OPT_CUDA_STEP_FACTOR_LAUNCH_H_
