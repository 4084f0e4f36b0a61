// The lazy update of short rows. The setup of the loops would cost more than one row, so many rows
// are gathered into a dense temporary weight.
#ifndef KERAS_OPT_CPU_STEP_SHORT_ROWS_H_
#define KERAS_OPT_CPU_STEP_SHORT_ROWS_H_

#include <cstring>
#include <type_traits>

#include "core/step/chunks.h"

namespace keras_opt::cpu {

// Quantized state is excluded, because its rounding noise depends on the original offset of a row.
inline bool HasShortRows(const Entry& entry) {
  return entry.traversal == TraversalMode::kGradientRows && entry.row_width < 64 &&
         !entry.has(kRoundStochastically);
}

// Calls `visit(bytes)`, with a compile-time constant where a call of memcpy would cost more than
// the copy.
template <class Visit>
KO_INLINE void WithRowBytes(int64_t bytes, Visit visit) {
  if (bytes == 4) return visit(std::integral_constant<int64_t, 4>());
  if (bytes == 8) return visit(std::integral_constant<int64_t, 8>());
  if (bytes == 16) return visit(std::integral_constant<int64_t, 16>());
  if (bytes == 32) return visit(std::integral_constant<int64_t, 32>());
  visit(bytes);
}

// Copies the first `count` of `rows` from `table` to `to`. Prefetches may use `listed_count` rows.
inline void GatherRows(const char* table, int64_t row_bytes, const int64_t* rows, int64_t count,
                       int64_t listed_count, char* to) {
  constexpr int64_t kPrefetchRows = 32;
  WithRowBytes(row_bytes, [=](auto bytes) {
    for (int64_t i = 0; i < count; ++i) {
      const char* prefetch_address = table + rows[Min(i + kPrefetchRows, listed_count - 1)] * bytes;
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(prefetch_address + byte);
      if (bytes > 32 || 64 % bytes != 0) __builtin_prefetch(prefetch_address + bytes - 1);
      std::memcpy(to + i * bytes, table + rows[i] * bytes, bytes);
    }
  });
}

inline void ScatterRows(const char* from, int64_t row_bytes, const int64_t* rows, int64_t count,
                        char* table) {
  WithRowBytes(row_bytes, [=](auto bytes) {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(table + rows[i] * bytes, from + i * bytes, bytes);
  });
}

// Gathers each batch of the rows of `chunk`, calls `update(dense_entry, dense_chunk)`, and scatters
// the results.
template <class Update>
void ForGatheredRows(const Entry& entry, Chunk chunk, Update update) {
  constexpr int64_t kElements = 1024;
  constexpr int kArrays = 2 + kMaxSlots;
  alignas(64) char gathered[kArrays][kElements * sizeof(double)];
  struct {
    char* table;
    int64_t row_bytes;
  } arrays[kArrays];
  int count = 0;
  const auto assign_gather_buffer = [&](void* table, DType dtype, int64_t width) -> void* {
    if (!table) return nullptr;
    arrays[count] = {static_cast<char*>(table), width * GetByteWidth(dtype)};
    return gathered[count++];
  };
  Entry dense = entry;
  dense.flags &= ~(kSparse | kLazy);
  dense.traversal = TraversalMode::kFlat;
  dense.weight = assign_gather_buffer(entry.weight, entry.dtype, entry.row_width);
  dense.master = assign_gather_buffer(entry.master, entry.master_dtype(), entry.row_width);
  for (int k = 0; k < kMaxSlots; ++k) {
    dense.slots[k] = entry.is_row_slot(k)
                         ? assign_gather_buffer(entry.slots[k], GetComputeType(entry.dtype), 1)
                         : assign_gather_buffer(entry.slots[k], entry.slot_dtype, entry.row_width);
  }
  alignas(64) int32_t element_indices[kElements];
  if (entry.rounds_weight()) dense.element_indices = element_indices;

  const int64_t batch = kElements / entry.row_width;
  const int64_t unique_count = entry.FindRow(kNoRow), end = Min(chunk.end_block, unique_count);
  for (int64_t first = chunk.first_block; first < end; first += batch) {
    const int64_t rows = Min(batch, end - first);
    for (int k = 0; k < count; ++k) {
      const auto [table, bytes] = arrays[k];
      GatherRows(table, bytes, entry.rows + first, rows, unique_count - first, gathered[k]);
    }
    for (int64_t i = 0; dense.element_indices && i < rows; ++i) {
      const int64_t width = entry.row_width, start = entry.rows[first + i] * width;
      for (int64_t j = 0; j < width; ++j) element_indices[i * width + j] = start + j;
    }
    dense.size = rows * entry.row_width;
    dense.grid = {1, dense.size};
    dense.gradient = GetAddress(entry.gradient, entry.gradient_dtype, first * entry.row_width);
    update(dense, Chunk{chunk.entry, 0, dense.grid.blocks()});
    for (int k = 0; k < count; ++k) {
      const auto [table, bytes] = arrays[k];
      ScatterRows(gathered[k], bytes, entry.rows + first, rows, table);
    }
  }
}

}  // namespace keras_opt::cpu

#endif  // KERAS_OPT_CPU_STEP_SHORT_ROWS_H_
