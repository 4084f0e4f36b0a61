// Operands that are contiguous parts of a larger buffer. Optimizer state is stored in this way,
// because TensorFlow's cost for a call grows with the number of variables.
#ifndef KERAS_OPT_CORE_SLICES_H_
#define KERAS_OPT_CORE_SLICES_H_

#include "core/call.h"

namespace keras_opt {

// The alignment of a slice within its buffer, which is that of TensorFlow's own allocations.
constexpr int64_t kSliceAlignmentBytes = 64;

// Returns the elements of `buffer` from `offset` on, with the given shape.
Buffer GetSlice(const Buffer& buffer, int64_t offset, Shape shape, bool requires_alignment = true);

// Returns the operands that the attribute `slices` describes, or `buffers` if it is empty. For each
// operand, it has an index into `buffers` and then either -1 for that whole buffer, or a rank, that
// many dimensions and an offset.
std::vector<Buffer> ResolveSlices(std::vector<Buffer> buffers, const std::vector<int64_t>& slices,
                                  bool requires_alignment = true);

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_SLICES_H_
