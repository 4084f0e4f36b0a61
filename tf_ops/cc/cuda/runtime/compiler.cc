#include "cuda/runtime/compiler.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "core/rules/table.h"
#include "cuda/runtime/image_cache.h"

// The library embeds the source of its device code, so that their versions always match. KO_RULES
// lists the files of the rules.
#define KO_SOURCES(X)                                           \
  X(core_clip_broadcast, "core/clip/broadcast.h")               \
  X(core_clip_clip, "core/clip/clip.h")                         \
  X(core_clip_element, "core/clip/element.inc")                 \
  X(core_math, "core/math.inc")                                 \
  X(core_rules_moments, "core/rules/moments.inc")               \
  X(core_rules_moving_average, "core/rules/moving_average.inc") \
  X(core_rules_operands, "core/rules/operands.inc")             \
  X(core_rules_rules, "core/rules/rules.inc")                   \
  X(core_step_abi, "core/step/abi.h")                           \
  X(core_step_chunks, "core/step/chunks.h")                     \
  X(core_step_codec, "core/step/codec.inc")                     \
  X(core_step_decision, "core/step/decision.h")                 \
  X(core_step_element, "core/step/element.inc")                 \
  X(core_step_factors, "core/step/factors.h")                   \
  X(core_step_step, "core/step/step.h")                         \
  X(core_sum_of_squares, "core/sum_of_squares.h")               \
  X(core_types, "core/types.h")                                 \
  X(core_update_backprop, "core/update/backprop.inc")           \
  X(core_update_update_grad, "core/update/update_grad.h")       \
  X(cuda_clip_cells, "cuda/clip/cells.cuh")                     \
  X(cuda_clip_elements, "cuda/clip/elements.cuh")               \
  X(cuda_runtime_arguments, "cuda/runtime/arguments.h")         \
  X(cuda_runtime_numbers, "cuda/runtime/numbers.cuh")           \
  X(cuda_runtime_ptx, "cuda/runtime/ptx.cuh")                   \
  X(cuda_runtime_threads, "cuda/runtime/threads.cuh")           \
  X(cuda_runtime_tile, "cuda/runtime/tile.cuh")                 \
  X(cuda_runtime_upload, "cuda/runtime/upload.cuh")             \
  X(cuda_sparse_sum_rows, "cuda/sparse/sum_rows.cuh")           \
  X(cuda_step_chunks, "cuda/step/chunks.cuh")                   \
  X(cuda_step_decide, "cuda/step/decide.cuh")                   \
  X(cuda_step_entries, "cuda/step/entries.cuh")                 \
  X(cuda_step_factor_launch, "cuda/step/factor_launch.h")       \
  X(cuda_step_factors, "cuda/step/factors.cuh")                 \
  X(cuda_step_row_slots, "cuda/step/row_slots.cuh")             \
  X(cuda_step_selected_rule, "cuda/step/selected_rule.cuh")     \
  X(cuda_update_update_grad, "cuda/update/update_grad.cuh")

#define KO_EMBED(name, path)                                                                     \
  asm(".pushsection .rodata\n.globl keras_opt_source_" #name "\n.hidden keras_opt_source_" #name \
      "\nkeras_opt_source_" #name ":\n.incbin \"tf_ops/cc/" path "\"\n.byte 0\n.popsection");    \
  extern "C" __attribute__((visibility("hidden"))) const char keras_opt_source_##name[];
KO_SOURCES(KO_EMBED)
KO_RULES(KO_EMBED)
#undef KO_EMBED

namespace keras_opt::cuda {
namespace {

#define KO_PATH(name, path) path,
#define KO_TEXT(name, path) keras_opt_source_##name,
const char* const kPaths[] = {KO_SOURCES(KO_PATH) KO_RULES(KO_PATH)};
const char* const kTexts[] = {KO_SOURCES(KO_TEXT) KO_RULES(KO_TEXT)};
#undef KO_PATH
#undef KO_TEXT

// These options match the rounding of the CPU: no fused multiply-add, and float32 denormals are
// flushed to zero.
const char* const kOptions[] = {"--std=c++17", "--fmad=false", "--ftz=true",
                                "--device-as-default-execution-space"};

void CheckNvrtc(int result, const char* function) {
  if (result == 0) return;
  throw std::runtime_error(std::string("keras-opt's call of ") + function + " failed with error " +
                           std::to_string(result) + ".");
}

#define KO_NVRTC(function, ...) CheckNvrtc(nvrtc().function(__VA_ARGS__), #function)

// Returns the compute capability of the current GPU, such as 90 for an H100.
int GetComputeCapability() {
  constexpr int kMajor = 75, kMinor = 76;
  int device, major, minor;
  KO_DRIVER(cuCtxGetDevice, &device);
  KO_DRIVER(cuDeviceGetAttribute, &major, kMajor, device);
  KO_DRIVER(cuDeviceGetAttribute, &minor, kMinor, device);
  return 10 * major + minor;
}

// Returns the newest architecture that both NVRTC and the GPU support.
int SelectArchitecture(int capability) {
  int count;
  KO_NVRTC(nvrtcGetNumSupportedArchs, &count);
  std::vector<int> supported(count);
  KO_NVRTC(nvrtcGetSupportedArchs, supported.data());
  int best = 0;
  for (const int architecture : supported) {
    if (best < architecture && architecture <= capability) best = architecture;
  }
  if (best > 0) return best;
  throw std::runtime_error("NVRTC is too new for a GPU of sm_" + std::to_string(capability) + ".");
}

class Compilation {
 public:
  explicit Compilation(const std::string& source) {
    KO_NVRTC(nvrtcCreateProgram, &program_, source.c_str(), "keras_opt.cu", std::size(kPaths),
             kTexts, kPaths);
  }
  ~Compilation() { nvrtc().nvrtcDestroyProgram(&program_); }

  // Unlike PTX, machine code loads on a driver that is older than NVRTC. This therefore returns PTX
  // only for a GPU that is newer than NVRTC.
  std::string Run(int capability) {
    const int architecture = SelectArchitecture(capability);
    const bool exact = architecture == capability;
    const std::string target = std::string("--gpu-architecture=") + (exact ? "sm_" : "compute_") +
                               std::to_string(architecture);
    std::vector<const char*> options = {target.c_str()};
    options.insert(options.end(), std::begin(kOptions), std::end(kOptions));
    const Nvrtc& api = nvrtc();
    if (api.nvrtcCompileProgram(program_, options.size(), options.data()) != 0) {
      throw std::runtime_error("NVRTC could not compile keras-opt's kernels:\n" +
                               ReadOutput(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog));
    }
    return exact ? ReadOutput(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
                 : ReadOutput(api.nvrtcGetPTXSize, api.nvrtcGetPTX);
  }

 private:
  std::string ReadOutput(int (*get_size)(Handle, size_t*), int (*get)(Handle, char*)) const {
    size_t size;
    CheckNvrtc(get_size(program_, &size), "NVRTC");
    std::string result(size, '\0');
    CheckNvrtc(get(program_, result.data()), "NVRTC");
    return result;
  }

  Handle program_;
};

// Returns everything that the image of `source` depends on.
std::string GetCacheKey(int capability, const std::string& source) {
  int major, minor;
  KO_NVRTC(nvrtcVersion, &major, &minor);
  std::string key = source;
  for (const int number : {capability, major, minor}) key += std::to_string(number) + ",";
  for (const char* option : kOptions) key += option;
  for (const char* text : kTexts) key += text;
  return key;
}

// GPUs with the same compute capability share an image.
const std::string& FindImage(int capability, const std::string& source) {
  static std::mutex mutex;
  static auto& images = *new std::map<std::pair<int, std::string>, std::string>;
  std::lock_guard lock(mutex);
  std::string& image = images[{capability, source}];
  if (image.empty()) {
    image = LoadOrCompileImage(GetCacheKey(capability, source),
                               [&] { return Compilation(source).Run(capability); });
  }
  return image;
}

// The first launch of a program may happen while XLA captures a CUDA graph. The driver then rejects
// calls that allocate, such as a module load, unless the thread is in relaxed capture mode.
Handle LoadModule(const std::string& image) {
  constexpr int kRelaxedCaptureMode = 2;
  int mode = kRelaxedCaptureMode;
  Handle module;
  KO_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  const int result = driver().cuModuleLoadData(&module, image.c_str());
  KO_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  CheckDriver(result, "cuModuleLoadData");
  return module;
}

Handle FindModule(Handle context, const std::string& source) {
  static std::mutex mutex;
  static auto& modules = *new std::map<std::pair<Handle, std::string>, Handle>;
  std::unique_lock lock(mutex);
  Handle& module = modules[{context, source}];
  if (module) return module;
  // Loading may wait for this GPU, which may be in a collective operation with another GPU whose
  // thread needs the lock.
  lock.unlock();
  const Handle loaded = LoadModule(FindImage(GetComputeCapability(), source));
  lock.lock();
  return module = loaded;
}

}  // namespace

Handle FindFunction(Handle context, const Program& program, const char* kernel) {
  std::string source = "#define KO_SPECIALIZATION ";
  for (const int32_t field : program.specialization) source += std::to_string(field) + ",";
  source += std::string("\n#include \"") + program.file + "\"\n";
  Handle function;
  KO_DRIVER(cuModuleGetFunction, &function, FindModule(context, source), kernel);
  return function;
}

}  // namespace keras_opt::cuda
