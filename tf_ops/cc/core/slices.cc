#include "core/slices.h"

namespace keras_opt {

Buffer GetSlice(const Buffer& buffer, int64_t offset, Shape shape, bool requires_alignment) {
  int64_t size = 1;
  bool is_valid = offset >= 0 && offset <= buffer.size;
  for (const int64_t dimension : shape) {
    is_valid &= dimension >= 0 && !__builtin_mul_overflow(size, dimension, &size);
  }
  KO_REQUIRE(is_valid && size <= buffer.size - offset, "A slice of shape ", shape, " at `offset` ",
             offset, " does not fit in a buffer of ", buffer.size, " elements.");
  KO_REQUIRE(!requires_alignment || offset * GetByteWidth(buffer.dtype) % kSliceAlignmentBytes == 0,
             "The `offset` of a slice must be a multiple of ", kSliceAlignmentBytes,
             " bytes. Received ", offset, " elements of ", buffer.dtype, ".");
  return {GetAddress(buffer.data, buffer.dtype, offset), buffer.dtype, std::move(shape), size};
}

std::vector<Buffer> ResolveSlices(std::vector<Buffer> buffers, const std::vector<int64_t>& slices,
                                  bool requires_alignment) {
  if (slices.empty()) return buffers;
  std::vector<Buffer> operands;
  operands.reserve(slices.size() / 2);
  for (auto next = slices.begin(); next != slices.end();) {
    const int64_t index = *next++;
    KO_REQUIRE(index >= 0 && index < static_cast<int64_t>(buffers.size()),
               "`slices` contains the buffer index ", index, ", which is not in [0, ",
               buffers.size(), ").");
    KO_REQUIRE(next != slices.end() && *next >= -1 && *next < slices.end() - next - 1,
               "`slices` contains an invalid rank, or ends within a slice.");
    const int64_t rank = *next++;
    operands.push_back(
        rank < 0 ? buffers[index]
                 : GetSlice(buffers[index], next[rank], {next, next + rank}, requires_alignment));
    next += rank + 1;
  }
  return operands;
}

}  // namespace keras_opt
