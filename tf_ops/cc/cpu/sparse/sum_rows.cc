#include "cpu/sparse/sum_rows.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <numeric>
#include <stdexcept>
#include <string>

#include "core/step/step.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/simd/targets.h"

#ifndef KERAS_OPT_CPU_SPARSE_SUM_ROWS_CC_
#define KERAS_OPT_CPU_SPARSE_SUM_ROWS_CC_
namespace keras_opt::cpu {

[[noreturn]] static void ThrowInvalidIndex(const SparseGradient& gradient, int64_t index) {
  ThrowInvalidArgument("The sparse gradient of '", gradient.owner, "' has the index ", index,
                       ", which is not in [0, ", gradient.row_count, ").");
}

}  // namespace keras_opt::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sparse/sum_rows.cc"
#include "hwy/foreach_target.h"

#include "cpu/simd/block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPrefetchRows = 16;
// Beyond this many bytes of a row, the hardware prefetcher takes over.
constexpr int64_t kPrefetchBytes = 512;

// Handling a partial vector would cost more than the rest of a short row. Loads and stores
// therefore extend into the next row if there is one, and that row is written afterwards.
template <class T>
KO_INLINE void SumGroupsAs(const Buffer& values, const int64_t* sources, const int64_t* starts,
                           int64_t count, T* sums) {
  using V = Lanes<T>;
  alignas(64) T last[kBlockSize];
  alignas(64) T scratch[kBlockSize];
  const void* data = values.data;
  const DType dtype = values.dtype;
  const int64_t size = values.size, width = size / values.shape[0], end = starts[count];
  const int64_t row_bytes = width * GetByteWidth(dtype);
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t column = 0; column < width; column += kBlockSize) {
      const int64_t n = Min(kBlockSize, width - column), padded = PadToLanes(n);
      const int64_t to = row * width + column;
      T* total = to + padded <= count * width ? sums + to : last;
      for (int64_t k = starts[row]; k < starts[row + 1]; ++k) {
        const char* prefetch_address =
            static_cast<const char*>(data) + sources[Min(k + kPrefetchRows, end - 1)] * row_bytes;
        for (int64_t byte = 0; byte < Min(row_bytes, kPrefetchBytes); byte += 64) {
          __builtin_prefetch(prefetch_address + byte);
        }
        const int64_t from = sources[k] * width + column;
        const T* block = LoadBlock(GetAddress(data, dtype, from), dtype,
                                   from + padded <= size ? padded : n, scratch);
        const bool first = k == starts[row];
        for (int64_t i = 0; i < padded; i += V::kCount) {
          (first ? V::Load(block + i) : V::Load(total + i) + V::Load(block + i)).Store(total + i);
        }
      }
      if (total == last) std::copy_n(last, n, sums + to);
    }
  }
}

// For each i < count, sums the rows of `values` listed in sources[starts[i], starts[i + 1]) into
// row i of `sums`.
void SumGroups(const Buffer& values, const int64_t* sources, const int64_t* starts, int64_t count,
               void* sums) {
  if (values.dtype == DType::kFloat64) {
    SumGroupsAs(values, sources, starts, count, static_cast<double*>(sums));
  } else {
    SumGroupsAs(values, sources, starts, count, static_cast<float*>(sums));
  }
}

// Calls `visit(i, index)` for each element of `indices`.
template <class Visit>
KO_INLINE void ForEachIndex(const Buffer& indices, Visit visit) {
  const int64_t count = indices.size;
  if (indices.dtype == DType::kInt32) {
    const int32_t* data = indices.as<int32_t>();
    for (int64_t i = 0; i < count; ++i) visit(i, int64_t{data[i]});
  } else {
    const int64_t* data = indices.as<int64_t>();
    for (int64_t i = 0; i < count; ++i) visit(i, data[i]);
  }
}

// Computes both outputs for float32 values without a sort. A bitmap has one bit for each row of the
// table, and the output row of an index is the number of set bits below its own.
void SumWithBitmap(const SparseGradient& gradient) {
  const int64_t count = gradient.indices.size, width = gradient.width();
  const int64_t row_count = gradient.row_count, word_count = CeilDiv(row_count, 64);
  const std::unique_ptr<uint64_t[]> bitmap(new uint64_t[word_count]());
  const std::unique_ptr<uint32_t[]> word_ranks(new uint32_t[word_count]);
  ForEachIndex(gradient.indices, [&](int64_t, uint64_t index) HWY_ATTR {
    if (KO_UNLIKELY(index >= static_cast<uint64_t>(row_count))) ThrowInvalidIndex(gradient, index);
    bitmap[index / 64] |= uint64_t{1} << index % 64;
  });
  int64_t unique_count = 0;
  for (int64_t i = 0; i < word_count; ++i) {
    word_ranks[i] = unique_count;
    unique_count += __builtin_popcountll(bitmap[i]);
  }
  int64_t* rows = gradient.rows;
  float* sums = gradient.sums.as<float>();
  const float* values = gradient.values.as<float>();
  std::fill(rows + unique_count, rows + count, kNoRow);
  // Adding to negative zero preserves every value, including signed zeros.
  WriteVectors(sums, unique_count * width, [](float* address, int64_t) HWY_ATTR {
    hn::StoreU(hn::Set(Lanes<float>::Tag(), -0.0f), Lanes<float>::Tag(), address);
  });
  std::memset(sums + unique_count * width, 0, (count - unique_count) * width * sizeof(float));
  ForEachIndex(gradient.indices, [&](int64_t i, uint64_t index) HWY_ATTR {
    const uint64_t lower_bits = bitmap[index / 64] & ((uint64_t{1} << index % 64) - 1);
    const int64_t rank = word_ranks[index / 64] + __builtin_popcountll(lower_bits);
    rows[rank] = index;
    const hn::Full128<float> tag;
    float* to = sums + rank * width;
    const float* from = values + i * width;
    int64_t column = 0;
    for (; column + 4 <= width; column += 4) {
      hn::StoreU(hn::Add(hn::LoadU(tag, to + column), hn::LoadU(tag, from + column)), tag,
                 to + column);
    }
    for (; column < width; ++column) to[column] += from[column];
  });
}

}  // namespace
}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keras_opt::cpu {
namespace {

HWY_EXPORT(SumGroups);
HWY_EXPORT(SumWithBitmap);

int GetBitWidth(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

// Replaces `keys` with their indices in sorted order and writes each distinct key to `rows`.
// Returns the start of each group of equal keys, followed by `count`. It is a stable radix sort of
// items that hold the key in the high bits and the index in the low bits. For a few thousand keys,
// std::sort would take longer than the whole lazy update.
template <class Item>
std::vector<int64_t> SortAndGroupKeys(int64_t* keys, int64_t count, int key_bits, int64_t* rows) {
  constexpr int kMaxDigitBits = 11;
  const int low = GetBitWidth(count), passes = CeilDiv(key_bits, kMaxDigitBits);
  const int bits = passes ? CeilDiv(key_bits, passes) : 0;
  const std::unique_ptr<Item[]> memory(new Item[2 * count]);
  Item *items = &memory[0], *next = &memory[count];
  for (int64_t i = 0; i < count; ++i) items[i] = static_cast<Item>(keys[i]) << low | i;
  for (int shift = low; shift < low + key_bits; shift += bits) {
    const auto digit = [=](Item item) { return int64_t(item >> shift) & ((1 << bits) - 1); };
    int64_t offsets[(1 << kMaxDigitBits) + 1];
    std::fill_n(offsets, (1 << bits) + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++offsets[digit(items[i]) + 1];
    std::partial_sum(offsets, offsets + (1 << bits), offsets);
    for (int64_t i = 0; i < count; ++i) next[offsets[digit(items[i])]++] = items[i];
    std::swap(items, next);
  }
  std::vector<int64_t> starts(count + 1);
  int64_t unique_count = 0;
  for (int64_t i = 0, previous = -1; i < count; ++i) {
    const int64_t key = items[i] >> low;
    keys[i] = items[i] & ((int64_t{1} << low) - 1);
    // A branch would often be mispredicted, so a duplicate is written and later overwritten.
    rows[unique_count] = key;
    starts[unique_count] = i;
    unique_count += key != previous;
    previous = key;
  }
  starts[unique_count] = count;
  starts.resize(unique_count + 1);
  return starts;
}

// The arguments of SumGroups for a whole gradient.
struct RowGroups {
  std::unique_ptr<int64_t[]> sources;
  std::vector<int64_t> starts;
};

// Validates and sorts the indices, and writes `gradient.rows`.
RowGroups GroupRows(const SparseGradient& gradient) {
  const int64_t count = gradient.indices.size;
  RowGroups groups = {std::unique_ptr<int64_t[]>(new int64_t[count]), {}};
  int64_t* keys = groups.sources.get();
  int64_t key_union = 0;
  HWY_NAMESPACE::ForEachIndex(gradient.indices, [&](int64_t i, int64_t index) {
    if (KO_UNLIKELY(index < 0 || index >= gradient.row_count)) ThrowInvalidIndex(gradient, index);
    key_union |= keys[i] = index;
  });
  const int key_bits = GetBitWidth(key_union);
  const auto group = key_bits + GetBitWidth(count) <= 64 ? SortAndGroupKeys<uint64_t>
                                                         : SortAndGroupKeys<unsigned __int128>;
  groups.starts = group(keys, count, key_bits, gradient.rows);
  std::fill(gradient.rows + groups.starts.size() - 1, gradient.rows + count, kNoRow);
  return groups;
}

// Sums the groups that start in the sorted rows [begin, end), and clears the padding in that range.
void SumRange(const SparseGradient& gradient, const RowGroups& groups, int64_t begin, int64_t end) {
  const Buffer& sums = gradient.sums;
  const int64_t* starts = groups.starts.data();
  const int64_t unique_count = groups.starts.size() - 1, width = gradient.width();
  const int64_t first = LowerBound(starts, unique_count, begin);
  HWY_DYNAMIC_DISPATCH(SumGroups)(gradient.values, groups.sources.get(), starts + first,
                                  LowerBound(starts, unique_count, end) - first,
                                  GetAddress(sums.data, sums.dtype, first * width));
  const int64_t padding_begin = std::clamp(unique_count, begin, end);
  std::memset(GetAddress(sums.data, sums.dtype, padding_begin * width), 0,
              (end - padding_begin) * width * GetByteWidth(sums.dtype));
}

// SumWithBitmap uses one thread and writes in random order, so its sums must fit in a cache. It
// also reads the whole bitmap.
bool PrefersBitmap(const SparseGradient& gradient) {
  constexpr int64_t kMaxWidth = 32, kMaxBytes = 4 << 20, kMaxRowsPerIndex = 512;
  return gradient.values.dtype == DType::kFloat32 && gradient.width() > 0 &&
         gradient.width() <= kMaxWidth && gradient.sums.bytes() <= kMaxBytes &&
         gradient.row_count / kMaxRowsPerIndex < gradient.indices.size;
}

}  // namespace

void SumRows(const ThreadPool& thread_pool, const std::vector<SparseGradient>& gradients) {
  // The time that each index takes, as an amount of memory traffic.
  constexpr int64_t kBytesPerIndex = 128;
  struct Range {
    size_t gradient_index;
    int64_t begin, end;
  };
  std::vector<Range> ranges;
  std::vector<Buffer> outputs;
  int64_t grouping_bytes = 0, summing_bytes = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const SparseGradient& gradient = gradients[i];
    const int64_t count = gradient.indices.size;
    outputs.push_back(gradient.sums);
    grouping_bytes += kBytesPerIndex * count;
    (PrefersBitmap(gradient) ? grouping_bytes : summing_bytes) += 2 * gradient.sums.bytes();
    if (PrefersBitmap(gradient) || gradient.width() == 0) continue;
    summing_bytes += 64 * count;
    // Tasks have equal numbers of input rows, because a few indices may account for most of them.
    const int64_t rows_per_task = CeilDiv(1 << 16, gradient.width() + 16);
    for (int64_t begin = 0; begin < count; begin += rows_per_task) {
      ranges.push_back({i, begin, Min(begin + rows_per_task, count)});
    }
  }
  PrefaultPages(thread_pool, outputs);

  std::vector<RowGroups> groups(gradients.size());
  // std::exception_ptr crashes if the process has loaded both libstdc++ and TensorFlow's libc++.
  std::vector<std::string> error_messages(gradients.size());
  std::atomic<bool> is_out_of_memory = false;
  ParallelFor(thread_pool, gradients.size(), grouping_bytes, [&](int64_t i) {
    try {
      if (PrefersBitmap(gradients[i])) {
        HWY_DYNAMIC_DISPATCH(SumWithBitmap)(gradients[i]);
      } else {
        groups[i] = GroupRows(gradients[i]);
      }
    } catch (const std::invalid_argument& error) {
      error_messages[i] = error.what();
    } catch (const std::exception&) {  // std::bad_alloc or std::length_error
      is_out_of_memory = true;
    }
  });
  for (const std::string& message : error_messages) KO_REQUIRE(message.empty(), message);
  if (is_out_of_memory) throw std::bad_alloc();
  ParallelFor(thread_pool, ranges.size(), summing_bytes, [&](int64_t task) {
    const auto [i, begin, end] = ranges[task];
    SumRange(gradients[i], groups[i], begin, end);
  });
}

}  // namespace keras_opt::cpu
#endif  // HWY_ONCE
