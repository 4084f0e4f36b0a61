// The CUDA back end. Each function is the GPU equivalent of the function of the same name in cpu/,
// and returns once its work is queued.
#ifndef KERAS_OPT_CUDA_KERNELS_H_
#define KERAS_OPT_CUDA_KERNELS_H_

#include "core/call.h"
#include "core/clip/clip.h"
#include "core/sparse/sparse_gradient.h"
#include "core/step/decision.h"
#include "core/step/step.h"
#include "core/update/update_grad.h"

namespace keras_opt::cuda {

// Runs `kernel` for a call on any device. If the CUDA kernels are unusable, a GPU call runs on the
// CPU with copies of its buffers.
void RunWithCpuFallback(Kernel kernel, Call& call);

void Copy(const Gpu& gpu, const void* from, void* to, int64_t bytes);

void Measure(const Gpu& gpu, const std::vector<Entry>& entries, const double* unscale,
             double* norms);

void Decide(const Gpu& gpu, const Decision& decision);

void Apply(const Gpu& gpu, const std::vector<Entry>& entries, const Step& step);

void BackpropUpdate(const Gpu& gpu, UpdateGrad operands);

// For an index out of range, this records a deferred error and outputs the single row kInvalidRow,
// which makes Apply write nothing.
void SumRows(const Gpu& gpu, const std::vector<SparseGradient>& gradients);

// In these functions, an invalid `clip_norm`, `use_norm` or bound gives NaN and a deferred error.

void MeasureNorms(const Gpu& gpu, const std::vector<NormTensor>& tensors, const Buffer& norm);

void ClipByNorm(Call& call, const NormPlan& plan, const std::vector<NormTensor>& tensors,
                const Buffer& clip_norm, const Buffer* use_norm, const Buffer& norm);

void ClipByNormGrad(Call& call, const NormPlan& plan, const std::vector<NormTensor>& tensors,
                    const Buffer& clip_norm, const Buffer& norm, const Buffer& norm_grad,
                    const Buffer& clip_norm_grad, const Buffer& total_norm_grad);

void NormGrad(Call& call, const std::vector<NormTensor>& tensors, const Buffer& norm,
              const Buffer& norm_grad);

void ClipByValue(Call& call, const BoundsPlan& plan);

void ClipByValueGrad(Call& call, const BoundsPlan& plan, ClampInput input);

}  // namespace keras_opt::cuda

#endif  // KERAS_OPT_CUDA_KERNELS_H_
