#ifndef KERAS_OPT_CORE_STEP_CHUNKS_H_
#define KERAS_OPT_CORE_STEP_CHUNKS_H_

#include "core/step/step.h"

namespace keras_opt {

// A range of blocks within one entry. One CPU task or one CUDA thread block processes it.
struct Chunk {
  int64_t entry;
  int64_t first_block;
  int64_t end_block;
};

// Divides all entries into chunks whose size does not depend on the number of threads.
struct Chunks {
  const Entry* entries;
  // The index of the first chunk of each entry, followed by the total count.
  const int64_t* starts;
  int64_t entry_count;
  int64_t blocks_per_chunk;
  // Whether each chunk of an entry with row slots consists of whole rows.
  bool aligns_row_slots;

  // Returns the number of blocks in a chunk of `entry`. A lazy update reads a whole row of the
  // accumulator before it resets any element, so such a row never spans two chunks.
  KO_INLINE int64_t GetChunkLength(const Entry& entry) const {
    const bool has_whole_rows =
        entry.traversal == TraversalMode::kAllRows || (aligns_row_slots && entry.row_slots);
    if (!has_whole_rows || entry.grid.width == 0) return blocks_per_chunk;
    // The smallest number of blocks that ends with a row.
    const int64_t width = entry.row_width;
    const int64_t unit = entry.traversal == TraversalMode::kFlat
                             ? width / Min(width & -width, kBlockSize)
                             : entry.grid.blocks_per_line();
    return CeilDiv(blocks_per_chunk, unit) * unit;
  }

  // Fills `starts`, which must have `entry_count + 1` elements.
  static KO_INLINE Chunks Plan(const Entry* entries, int64_t entry_count, int64_t blocks_per_chunk,
                               int64_t* starts, bool aligns_row_slots = false) {
    const Chunks chunks = {entries, starts, entry_count, blocks_per_chunk, aligns_row_slots};
    starts[0] = 0;
    for (int64_t i = 0; i < entry_count; ++i) {
      const Entry& entry = entries[i];
      starts[i + 1] = starts[i] + CeilDiv(entry.grid.blocks(), chunks.GetChunkLength(entry));
    }
    return chunks;
  }

  KO_INLINE int64_t size() const { return starts[entry_count]; }

  KO_INLINE Chunk operator[](int64_t chunk) const {
    const int64_t entry = LowerBound(starts, entry_count, chunk + 1) - 1;
    const int64_t chunk_length = GetChunkLength(entries[entry]);
    const int64_t first = (chunk - starts[entry]) * chunk_length;
    return {entry, first, Min(first + chunk_length, entries[entry].grid.blocks())};
  }
};

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_STEP_CHUNKS_H_
