// Schedules the two passes of a factored rule. The update of an entry closely follows its first
// pass, so that it finds the gradient and the weight in the cache.
#include "cpu/step/factors.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>

#include "cpu/parallel.h"
#include "cpu/step/factor_pass.h"

namespace keras_opt::cpu {
namespace {

constexpr int64_t kBlocksPerChunk = 256;
constexpr int64_t kBytesPerElement = 20;

struct EntryProgress {
  EntryProgress(const Step& step, const Entry& entry, int64_t index)
      : pass(step, entry, index), remaining_tasks(pass.task_count()), is_ready(!remaining_tasks) {}

  FactorPass pass;
  std::atomic<int64_t> remaining_tasks;
  std::atomic<bool> is_ready;  // Whether the factors and `trust_ratio` are complete.
  double trust_ratio = 1;
};

struct Task {
  bool is_update;
  int64_t entry;
  int64_t index;  // The index of the chunk in the call, or of the task in its FactorPass.
};

// Returns all tasks in their order of execution. Up to `delay` tasks of later entries separate the
// two passes of an entry, so that no thread has to wait for the end of the first.
std::vector<Task> OrderTasks(const std::deque<EntryProgress>& progress, const Chunks& chunks,
                             int64_t delay) {
  std::vector<Task> tasks;
  // For each entry, the number of first-pass tasks after which its update is due.
  std::vector<int64_t> due_counts;
  int64_t started_count = 0;
  size_t next_update = 0;
  const auto add_updates = [&](int64_t count) {
    for (; next_update < due_counts.size() && due_counts[next_update] <= count; ++next_update) {
      // The last chunks are the most recently read.
      for (int64_t i = chunks.starts[next_update + 1]; i-- > chunks.starts[next_update];)
        tasks.push_back({true, static_cast<int64_t>(next_update), i});
    }
  };
  for (int64_t entry = 0; entry < chunks.entry_count; ++entry) {
    for (int64_t i = 0; i < progress[entry].pass.task_count(); ++i) {
      add_updates(started_count++);
      tasks.push_back({false, entry, i});
    }
    due_counts.push_back(started_count + delay);
  }
  add_updates(started_count + delay);
  return tasks;
}

}  // namespace

void ApplyFactored(const ThreadPool& thread_pool, const std::vector<Entry>& entries,
                   const Step& step, const ChunkUpdater& update) {
  if (step.norms) std::fill_n(step.norms, entries.size(), 0.0);
  std::deque<EntryProgress> progress;
  int64_t element_count = 0;
  for (const Entry& entry : entries) {
    progress.emplace_back(step, entry, progress.size());
    element_count += entry.size;
  }
  std::vector<int64_t> starts(entries.size() + 1);
  const Chunks chunks =
      Chunks::Plan(entries.data(), entries.size(), kBlocksPerChunk, starts.data());
  const std::vector<Task> tasks = OrderTasks(progress, chunks, thread_pool.count);
  Step update_step = step;
  update_step.norms = nullptr;
  ParallelFor(thread_pool, tasks.size(), element_count * kBytesPerElement, [&](int64_t i) {
    const Task task = tasks[i];
    EntryProgress& entry = progress[task.entry];
    if (task.is_update) {
      // Tasks start in order, so those that this one waits for are running on other threads.
      while (!entry.is_ready) std::this_thread::yield();
      return update(update_step, entry.pass.GetUpdateEntry(), chunks[task.index],
                    entry.trust_ratio);
    }
    entry.pass.RunTask(task.index);
    if (--entry.remaining_tasks > 0) return;
    entry.trust_ratio = entry.pass.Finish();
    entry.is_ready = true;
  });
}

}  // namespace keras_opt::cpu
