#ifndef KERAS_OPT_CPU_PARALLEL_H_
#define KERAS_OPT_CPU_PARALLEL_H_

#include "core/call.h"

namespace keras_opt::cpu {

// Runs `task(0)` to `task(count - 1)`, which must not throw, with denormals flushed to zero.
// `bytes` is the total memory traffic of the tasks, and limits the number of threads. The calling
// thread also runs tasks and never waits for one that has not started, so a busy pool cannot
// deadlock it. Tasks start in the order of their indices, so one may wait for an earlier one.
void ParallelFor(const ThreadPool& thread_pool, int64_t count, int64_t bytes,
                 const std::function<void(int64_t)>& task);

// A parallel memcpy.
void Copy(const ThreadPool& thread_pool, const void* from, void* to, int64_t bytes);

}  // namespace keras_opt::cpu

#endif  // KERAS_OPT_CPU_PARALLEL_H_
