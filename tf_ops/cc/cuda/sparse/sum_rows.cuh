// The kernels of cuda/sparse/sum_rows.cc, in the order in which they run. A thread block works on
// one table.
#include "cuda/runtime/threads.cuh"

namespace keras_opt::cuda {

constexpr int kKeysPerThread = kKeysPerTile / kThreadsPerBlock;

// A table with its part of the scratch arrays.
struct TableView : RowsTable {
  KO_DEVICE TableView(const RowsLaunch& launch, int64_t index)
      : RowsTable(*AssumeGlobal(launch.tables + index)),
        index(index),
        first_key(launch.first_keys[index]),
        keys(launch.keys + first_key),
        run_counts(launch.run_counts + first_key / kThreadsPerBlock),
        run_starts(launch.run_starts + first_key) {}

  // Selects the table whose range contains `item`, given the first item of each table.
  KO_DEVICE TableView(const RowsLaunch& launch, const int64_t* first_items, int64_t item)
      : TableView(launch, LowerBound(first_items, launch.table_count, item + 1) - 1) {}

  KO_DEVICE bool StartsRun(int64_t i) const {
    return i < count && (i == 0 || keys[i - 1].row != keys[i].row);
  }

  KO_DEVICE int64_t GetRunCount() const { return run_counts[(count - 1) / kThreadsPerBlock]; }

  const int64_t index, first_key;
  RowKey* const keys;
  int64_t* const run_counts;
  int64_t* const run_starts;
};

// Returns the inclusive prefix sum of `x` over the thread block. Every thread must call this.
KO_DEVICE int64_t BlockInclusiveSum(int64_t x) {
  __shared__ int64_t shared[kThreadsPerBlock];
  for (unsigned distance = 1; distance < kThreadsPerBlock; distance *= 2) {
    shared[threadIdx.x] = x;
    __syncthreads();
    if (threadIdx.x >= distance) x += shared[threadIdx.x - distance];
    __syncthreads();
  }
  return x;
}

// The keys of one thread in a stable merge of pairs of sorted segments. They are kThreadsPerBlock
// apart, from `first` on. Each advances by the number of keys of the other segment that precede it.
template <class Index>
struct MergedKeys {
  // `from` has `count` keys in sorted segments of `length`, which is a power of two.
  KO_DEVICE MergedKeys(const RowKey* from, Index count, Index length, Index first) {
    Index others[kKeysPerThread], ranks[kKeysPerThread] = {};
    KO_UNROLL for (int k = 0; k < kKeysPerThread; ++k) {
      const Index i = first + k * kThreadsPerBlock;
      keys[k] = from[Min(i, count - 1)];
      others[k] = (i & -length) ^ length;
    }
    // The binary searches have no branches, so that their loads are in flight together. The last
    // step, of size 1, is repeated because a rank can be equal to `length`.
    for (Index span = length; span > 0; span /= 2) {
      const Index step = (span + 1) / 2;
      KO_UNROLL for (int k = 0; k < kKeysPerThread; ++k) {
        const Index probe = others[k] + ranks[k] + step - 1;
        const int64_t row = from[Min(probe, count - 1)].row;
        const bool precedes = (others[k] & length) ? row < keys[k].row : row <= keys[k].row;
        ranks[k] += (probe < count) & precedes ? step : 0;
      }
    }
    KO_UNROLL for (int k = 0; k < kKeysPerThread; ++k) {
      const Index i = first + k * kThreadsPerBlock;
      positions[k] = i < count ? (i & ~length) + ranks[k] : -1;
    }
  }

  KO_DEVICE void Store(RowKey* to) const {
    KO_UNROLL for (int k = 0; k < kKeysPerThread; ++k) {
      if (positions[k] >= 0) to[positions[k]] = keys[k];
    }
  }

  RowKey keys[kKeysPerThread];
  Index positions[kKeysPerThread];
};

KO_KERNEL SortTiles(const RowsLaunch launch) {
  __shared__ RowKey tile[kKeysPerTile];
  const int64_t first_key = int64_t{blockIdx.x} * kKeysPerTile;
  const TableView table(launch, launch.first_keys, first_key);
  const int64_t first = first_key - table.first_key;
  const int size = Min<int64_t>(kKeysPerTile, table.count - first);
  for (int i = threadIdx.x; i < size; i += kThreadsPerBlock) {
    tile[i] = {launch.index_dtype == DType::kInt32
                   ? static_cast<const int32_t*>(table.indices)[first + i]
                   : static_cast<const int64_t*>(table.indices)[first + i],
               first + i};
  }
  __syncthreads();
  for (int length = 1; length < size; length *= 2) {
    const MergedKeys<int> merged(tile, size, length, threadIdx.x);
    __syncthreads();
    merged.Store(tile);
    __syncthreads();
  }
  for (int i = threadIdx.x; i < size; i += kThreadsPerBlock) table.keys[first + i] = tile[i];
}

KO_KERNEL Merge(const RowsLaunch launch) {
  const int64_t first_key = int64_t{blockIdx.x} * kKeysPerTile;
  const TableView table(launch, launch.first_keys, first_key);
  MergedKeys<int64_t>(table.keys, table.count, launch.sorted_length,
                      first_key - table.first_key + threadIdx.x)
      .Store(launch.merged + table.first_key);
}

KO_KERNEL CountRuns(const RowsLaunch launch) {
  const TableView table(launch, launch.first_keys, GetGlobalThreadIndex());
  const int64_t runs = BlockInclusiveSum(table.StartsRun(GetGlobalThreadIndex() - table.first_key));
  if (threadIdx.x == kThreadsPerBlock - 1) launch.run_counts[blockIdx.x] = runs;
}

// Computes the prefix sums of the run counts of table `blockIdx.x`. Each thread scans one segment.
KO_KERNEL ScanRunCounts(const RowsLaunch launch) {
  const TableView table(launch, blockIdx.x);
  const int64_t size = CeilDiv(table.count, kThreadsPerBlock);
  const int64_t segment_size = CeilDiv(size, kThreadsPerBlock);
  const int64_t first = threadIdx.x * segment_size, end = Min(first + segment_size, size);
  int64_t own = 0;
  for (int64_t i = first; i < end; ++i) own += table.run_counts[i];
  int64_t total = BlockInclusiveSum(own) - own;
  for (int64_t i = first; i < end; ++i) table.run_counts[i] = total += table.run_counts[i];
}

KO_KERNEL ListRuns(const RowsLaunch launch) {
  const TableView table(launch, launch.first_keys, GetGlobalThreadIndex());
  const int64_t i = GetGlobalThreadIndex() - table.first_key;
  const bool starts = table.StartsRun(i);
  const int64_t runs_in_block = BlockInclusiveSum(starts);
  if (i >= table.count) return;
  const int64_t lowest = table.keys[0].row, highest = table.keys[table.count - 1].row;
  if (lowest < 0 || highest >= table.row_count) {
    table.rows[i] = i == 0 ? kInvalidRow : kNoRow;
    if (i == 0) SetDeferredError(table.deferred_error, lowest < 0 ? lowest : highest);
    return;
  }
  if (starts) {
    const int64_t run =
        (i < kThreadsPerBlock ? 0 : launch.run_counts[blockIdx.x - 1]) + runs_in_block - 1;
    table.rows[run] = table.keys[i].row;
    table.run_starts[run] = i;
  }
  if (i >= table.GetRunCount()) table.rows[i] = kNoRow;
}

// The sums of kColumnsPerThread columns, which are one lane count apart.
struct ColumnSums {
  // The default is negative zero, because adding to it preserves every value, also a signed zero.
  KO_DEVICE ColumnSums(const TableView& table, int64_t first_column, Real initial_value = -0.0)
      : table(table), first_column(first_column) {
    KO_UNROLL for (int k = 0; k < kColumnsPerThread; ++k) sums[k] = initial_value;
  }

  KO_DEVICE int64_t GetColumn(int k) const { return first_column + (k << table.lane_bits); }

  // Columns past the end load the last column, because a branch would delay the later loads.
  template <DType kFrom>
  KO_DEVICE void AddRow(const void* array, int64_t row) {
    KO_UNROLL for (int k = 0; k < kColumnsPerThread; ++k) {
      sums[k] += LoadElement<kFrom>(array, row * table.width + Min(GetColumn(k), table.width - 1));
    }
  }

  // Adds the rows of values that the keys [first, end) list.
  KO_DEVICE void AddValues(int64_t first, int64_t end) {
    _Pragma("unroll 4") for (int64_t i = first; i < end; ++i) {
      AddRow<kDType>(table.values, table.keys[i].source);
    }
  }

  KO_DEVICE void Store(void* array, int64_t row) const {
    KO_UNROLL for (int k = 0; k < kColumnsPerThread; ++k) {
      if (GetColumn(k) < table.width)
        StoreElement<kRealDType>(sums[k], array, row * table.width + GetColumn(k));
    }
  }

  const TableView& table;
  const int64_t first_column;
  Real sums[kColumnsPerThread];
};

// Returns the window or run of this thread, given the first thread block of each table.
KO_DEVICE int64_t GetOutputRow(const TableView& table, const int64_t* first_blocks) {
  return (GetGlobalThreadIndex() - first_blocks[table.index] * kThreadsPerBlock) >> table.lane_bits;
}

// Calls `visit(first_column)` for each ColumnSums of this thread.
template <class Visit>
KO_DEVICE void ForEachColumnGroup(const TableView& table, Visit visit) {
  const int lanes = 1 << table.lane_bits;
  for (int64_t i = threadIdx.x & (lanes - 1); i < table.width; i += lanes * kColumnsPerThread) {
    visit(i);
  }
}

KO_KERNEL SumWindows(const RowsLaunch launch) {
  const TableView table(launch, launch.first_window_blocks, blockIdx.x);
  const int64_t window = GetOutputRow(table, launch.first_window_blocks);
  const int64_t first = window * kWindow, end = first + kWindow;
  if (end > table.count || table.keys[first].row != table.keys[end - 1].row) return;
  ForEachColumnGroup(table, [&](int64_t first_column) {
    ColumnSums sums(table, first_column);
    sums.AddValues(first, end);
    sums.Store(table.windows, window);
  });
}

KO_KERNEL SumRuns(const RowsLaunch launch) {
  const TableView table(launch, launch.first_run_blocks, blockIdx.x);
  const int64_t run = GetOutputRow(table, launch.first_run_blocks);
  if (run >= table.count) return;
  const int64_t row = table.rows[run], run_count = table.GetRunCount();
  if (row == kInvalidRow || row == kNoRow) {
    return ForEachColumnGroup(table, [&](int64_t first_column) {
      ColumnSums(table, first_column, row == kInvalidRow ? GetNan() : 0).Store(table.sums, run);
    });
  }
  const int64_t first = table.run_starts[run];
  const int64_t end = run + 1 < run_count ? table.run_starts[run + 1] : table.count;
  const int64_t first_window = CeilDiv(first, kWindow), end_window = end / kWindow;
  ForEachColumnGroup(table, [&](int64_t first_column) {
    ColumnSums sums(table, first_column);
    sums.AddValues(first, Min(first_window * kWindow, end));
    _Pragma("unroll 4") for (int64_t window = first_window; window < end_window; ++window) {
      sums.AddRow<kRealDType>(table.windows, window);
    }
    if (first_window <= end_window) sums.AddValues(end_window * kWindow, end);
    sums.Store(table.sums, run);
  });
}

}  // namespace keras_opt::cuda
