// The kernel arguments that the host passes to the device. Both compile this header. Every kernel
// takes one of the `*Launch` structs, and runs in blocks of kThreadsPerBlock threads.
#ifndef KERAS_OPT_CUDA_RUNTIME_ARGUMENTS_H_
#define KERAS_OPT_CUDA_RUNTIME_ARGUMENTS_H_

#include "core/clip/clip.h"
#include "core/step/chunks.h"
#include "core/step/decision.h"
#include "core/sum_of_squares.h"

namespace keras_opt::cuda {

constexpr int kThreadsPerBlock = 256;

// Indices into KO_SPECIALIZATION, the compile-time constants of a program. Only the step kernels
// use more than the first two.
enum SpecializationField {
  kDTypeField,
  kOperationField,  // A Pass or a ClipOperation.
  kRuleField,
  kFlagsField,
  kTraversalField,
  kGradientDTypeField,
  kSlotDTypeField,
  kSlotMaskField,  // The mask of the slots that are present.
  kDecayCountField,
  kFieldCount,
};

// Mapped host memory in which a kernel records an invalid input value.
struct DeferredError {
  double value;
  int64_t is_set;
};

// A part of a table. Its size is 4 KiB, the limit on kernel parameters that every driver supports.
struct UploadLaunch {
  uint64_t* destination;
  int64_t word_count;
  uint64_t words[510];
};

// Arguments of the step kernels.

enum class Pass { kMeasure, kNorms, kApply };

// Indices into the sums of one chunk. Pass::kNorms has two sums, and the other passes have one.
enum ChunkSum { kGradientSum = 0, kWeightSum = 0, kDirectionSum = 1 };
KO_INLINE constexpr int GetSumCount(Pass pass) { return pass == Pass::kNorms ? 2 : 1; }

struct StepLaunch {
  Step step;
  const double* unscale;
  Chunks chunks;                    // Entries are sorted by their specialization.
  const int64_t* original_indices;  // The index of each entry before sorting.
  int64_t first_chunk;
  SumOfSquares* sums;  // GetSumCount(pass) sums for each chunk, indexed by ChunkSum.
  double* trust_ratios;
  int64_t* has_invalid_rows;  // If CheckRows sets this, no variable is written.
  DeferredError* deferred_error;
};

// Arguments of the kernels that sum the duplicate rows of sparse gradients.

// The only row of a gradient that had an index out of range. The Python layer tests for it.
constexpr int64_t kInvalidRow = -1;
// Each window of this many sorted rows with one index is summed in advance, so that a frequent
// index does not serialize the work on one thread.
constexpr int64_t kWindow = 128;

// The number of keys that one thread block sorts in shared memory.
constexpr int kKeysPerTile = 4 * kThreadsPerBlock;
// The number of columns of a row that one thread sums together.
constexpr int kColumnsPerThread = 4;

struct RowKey {
  int64_t row;
  int64_t source;
};

// A SparseGradient that has at least one index.
struct RowsTable {
  const void* indices;
  const void* values;
  void* sums;
  int64_t* rows;
  void* windows;  // The sum of each window.
  DeferredError* deferred_error;
  int64_t count, width, row_count;
  int64_t lane_bits;  // 2^lane_bits threads sum one row.
};

// The keys of each table are padded to whole tiles in `keys`, `merged` and `run_starts`.
struct RowsLaunch {
  const RowsTable* tables;
  int64_t table_count;
  DType index_dtype;
  // The index of each table's first key, and of its first thread block in SumWindows and SumRuns.
  const int64_t* first_keys;
  const int64_t* first_window_blocks;
  const int64_t* first_run_blocks;
  RowKey* keys;
  RowKey* merged;
  int64_t sorted_length;  // The length of each sorted segment of `keys`.
  // For each kThreadsPerBlock keys, the number of their table's runs that start in or before them.
  int64_t* run_counts;
  int64_t* run_starts;  // The start of each run of equal indices within its table's keys.
};

// Arguments of the clipping kernels.

enum class ClipOperation {
  // These operations are elementwise. They apply the functions of core/clip/element.inc.
  kApplyFactor,
  kNormBackprop,
  kClamp,
  kClampBackprop,
  // These operations are reductions. They add one term for each element to its cell.
  kSquare,
  kProjection,  // grad * x / norm
  kValue,
  kLowBackprop,
  kHighBackprop,
};

constexpr int64_t kClipElementsPerTask = 1 << 14;

// Distributes a reduction of `terms` terms for each of `cells` cells. A thread block processes one
// slice of the terms of several cells, with `lanes` threads for each cell.
struct Tiling {
  int64_t cells, terms, terms_per_slice;
  int32_t lanes;
  bool cells_adjacent;  // If false, the terms of one cell are contiguous.

  KO_INLINE int64_t tiles() const { return CeilDiv(cells, kThreadsPerBlock / lanes); }
  KO_INLINE int64_t slices() const { return CeilDiv(terms, terms_per_slice); }
};

// The layout index that means that all elements map to the same cell.
constexpr int32_t kScalarLayout = -1;

// Indices of the arrays that an operation broadcasts to its tensors. An operation has at most two,
// so the operands of different operations share indices.
enum BroadcastOperand {
  kClipFactorOperand = 0,
  kRadialFactorOperand = 1,
  kLowOperand = 0,
  kHighOperand = 1,
  kNormOperand = 1,
  kBroadcastOperandCount = 2,
};

// A tensor, with the layout of each broadcast operand as an index into ClipLaunch::layouts.
struct ClipTensor {
  const void* x;
  const void* grad;
  void* out;
  int64_t size;
  int32_t layouts[kBroadcastOperandCount];
  Tiling tiling;
  int64_t first_slice;
};

// Returns the operand whose layout defines the cells of a reduction.
KO_INLINE constexpr int GetReducedOperand(ClipOperation operation) {
  return operation == ClipOperation::kHighBackprop ? kHighOperand : 0;
}

struct ClipLaunch {
  const ClipTensor* tensors;
  const int64_t* starts;  // The first task of each part.
  int64_t tensor_count;
  int64_t first_task;
  const Broadcast* layouts;
  // Indexed by BroadcastOperand.
  const void* operands[kBroadcastOperandCount];
  SumOfSquares* sums;  // [slices, cells]
  DeferredError* deferred_error;
};

struct ReduceLaunch {
  const SumOfSquares* sums;
  Tiling tiling;  // Its terms are the slices.
  bool take_square_root;
  const double* addend;  // May be null.
  DType dtype;
  void* out;
};

// A Factor for each cell or group, in each compute type that is needed.
struct Factors {
  Factor<float>* float32;
  Factor<double>* float64;
};

struct CellsLaunch {
  NormPlan plan;
  int64_t groups;
  const double* norms;
  const double* clip_norms;
  const double* norm_grads;
  Factors clip, radial;
  double* projections;
  double* norm_terms;
  DeferredError* invalid_clip_norm;
  DeferredError* invalid_norm;
};

}  // namespace keras_opt::cuda

#endif  // KERAS_OPT_CUDA_RUNTIME_ARGUMENTS_H_
