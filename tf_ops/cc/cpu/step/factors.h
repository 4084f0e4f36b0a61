#ifndef KERAS_OPT_CPU_STEP_FACTORS_H_
#define KERAS_OPT_CPU_STEP_FACTORS_H_

#include "core/call.h"
#include "core/step/chunks.h"

namespace keras_opt::cpu {

using ChunkUpdater = std::function<void(const Step&, const Entry&, Chunk, double trust_ratio)>;

// Runs an update step of a factored rule: computes the moments and factors of each entry, and then
// calls `update` for each of its chunks. It also writes `step.norms`.
void ApplyFactored(const ThreadPool& thread_pool, const std::vector<Entry>& entries,
                   const Step& step, const ChunkUpdater& update);

}  // namespace keras_opt::cpu

#endif  // KERAS_OPT_CPU_STEP_FACTORS_H_
