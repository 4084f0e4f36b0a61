// Sorts the indices by merging, lists the runs of equal ones, and sums each run in a fixed order.
// Each launch covers all tables.
#include "cuda/kernels.h"
#include "cuda/runtime/deferred_errors.h"
#include "cuda/runtime/launcher.h"

namespace keras_opt::cuda {
namespace {

RowsTable CreateTable(const SparseGradient& gradient) {
  RowsTable table = {gradient.indices.data, gradient.values.data, gradient.sums.data,
                     gradient.rows};
  table.deferred_error =
      RegisterDeferredError("The sparse gradient of '" + gradient.owner + "' has the index ",
                            ", which is not in [0, " + std::to_string(gradient.row_count) +
                                "). No weight was updated with it.");
  table.count = gradient.indices.size;
  table.width = gradient.width();
  table.row_count = gradient.row_count;
  while (kColumnsPerThread << table.lane_bits < table.width &&
         1 << table.lane_bits < kThreadsPerBlock) {
    ++table.lane_bits;
  }
  return table;
}

}  // namespace

void SumRows(const Gpu& gpu, const std::vector<SparseGradient>& gradients) {
  ThrowDeferredError();
  Launcher launcher(gpu);
  std::vector<RowsTable> tables;
  std::vector<int64_t> first_keys = {0}, first_window_blocks = {0}, first_run_blocks = {0};
  std::vector<int64_t> first_window_elements = {0};
  const auto append_size = [](std::vector<int64_t>& starts, int64_t size) {
    starts.push_back(starts.back() + size);
  };
  int64_t max_count = 0;
  for (const SparseGradient& gradient : gradients) {
    if (gradient.indices.size == 0) continue;
    const RowsTable& table = tables.emplace_back(CreateTable(gradient));
    const int64_t rows_per_block = kThreadsPerBlock >> table.lane_bits;
    append_size(first_keys, CeilDiv(table.count, kKeysPerTile) * kKeysPerTile);
    append_size(first_window_blocks, CeilDiv(table.count / kWindow, rows_per_block));
    append_size(first_run_blocks, CeilDiv(table.count, rows_per_block));
    append_size(first_window_elements, table.count / kWindow * table.width);
    max_count = std::max(max_count, table.count);
  }
  if (tables.empty()) return;

  const int64_t key_count = first_keys.back(), key_blocks = key_count / kThreadsPerBlock;
  const DType sum_dtype = gradients[0].sums.dtype;
  const int64_t window_words = CeilDiv(first_window_elements.back() * GetByteWidth(sum_dtype), 8);
  RowsLaunch launch = {};
  launch.table_count = tables.size();
  launch.index_dtype = gradients[0].indices.dtype;
  launch.keys = launcher.AllocateScratch<RowKey>(2 * key_count);
  launch.merged = launch.keys + key_count;
  launch.run_counts = launcher.AllocateScratch<int64_t>(key_blocks + key_count + window_words);
  launch.run_starts = launch.run_counts + key_blocks;
  for (size_t i = 0; i < tables.size(); ++i) {
    tables[i].windows =
        GetAddress(launch.run_starts + key_count, sum_dtype, first_window_elements[i]);
  }
  std::tie(launch.tables, launch.first_keys, launch.first_window_blocks, launch.first_run_blocks) =
      launcher.Upload(tables, first_keys, first_window_blocks, first_run_blocks);

  const Program program = {"cuda/sparse/sum_rows.cuh",
                           {static_cast<int32_t>(gradients[0].values.dtype)}};
  launcher.Launch(program, "SortTiles", key_count / kKeysPerTile, launch);
  for (launch.sorted_length = kKeysPerTile; launch.sorted_length < max_count;
       launch.sorted_length *= 2) {
    launcher.Launch(program, "Merge", key_count / kKeysPerTile, launch);
    std::swap(launch.keys, launch.merged);
  }
  launcher.Launch(program, "CountRuns", key_blocks, launch);
  launcher.Launch(program, "ScanRunCounts", launch.table_count, launch);
  launcher.Launch(program, "ListRuns", key_blocks, launch);
  launcher.Launch(program, "SumWindows", first_window_blocks.back(), launch);
  launcher.Launch(program, "SumRuns", first_run_blocks.back(), launch);
}

}  // namespace keras_opt::cuda
