// The XLA adapter, with its handlers exported for JAX to register.
#include "xla/ffi/api/ffi.h"

#undef XLA_FFI_REGISTER_HANDLER
#define XLA_FFI_REGISTER_HANDLER(api, name, platform, handler) static_assert(true)
#include "xla/adapter.cc"

#pragma GCC visibility push(default)
extern "C" {
XLA_FFI_Error* on_cpu(XLA_FFI_CallFrame* frame) { return keras_opt::kHostHandler(frame); }
XLA_FFI_Error* on_gpu(XLA_FFI_CallFrame* frame) { return keras_opt::kGpuHandler(frame); }
}
#pragma GCC visibility pop
