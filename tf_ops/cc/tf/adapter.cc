// The OpKernel for all ops. It locks the variables and passes raw pointers to a kernel.
#include "tf/adapter.h"

#include <algorithm>
#include <map>

#include "core/call.h"
#include "kernels/copy.h"
#include "kernels/dispatch.h"
// In TensorFlow 2.23, the template behind LookupResource calls a deprecated function.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#pragma GCC diagnostic pop
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/port.h"
#include "xla/stream_executor/stream.h"

namespace keras_opt {
namespace {

namespace tf = tensorflow;

constexpr std::string_view kPrefix = "KerasOpt";

// The order matches DType.
constexpr tf::DataType kTypes[] = {tf::DT_HALF, tf::DT_BFLOAT16, tf::DT_FLOAT, tf::DT_DOUBLE,
                                   tf::DT_INT8, tf::DT_INT32,    tf::DT_INT64};

void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw status;
}

Buffer ToBuffer(const tf::Tensor& tensor) {
  const auto type = std::find(std::begin(kTypes), std::end(kTypes), tensor.dtype());
  Shape shape(tensor.dims());
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = tensor.dim_size(i);
  return {tensor.data(), static_cast<DType>(type - kTypes), std::move(shape), tensor.NumElements()};
}

struct Unlock {
  void operator()(tf::Var* variable) const { variable->mu()->unlock(); }
};

struct Attributes {
  explicit Attributes(const tf::NodeDef& node) {
    for (const auto& [name, value] : node.attr()) {
      if (value.has_s()) strings[name] = value.s();
      if (value.has_i()) ints[name] = {value.i()};
      if (value.has_b()) ints[name] = {value.b()};
      if (value.has_list()) ints[name].assign(value.list().i().begin(), value.list().i().end());
    }
  }

  std::map<std::string, std::vector<int64_t>> ints;
  std::map<std::string, std::string> strings;
};

class TensorFlowCall final : public Call {
 public:
  TensorFlowCall(tf::OpKernelContext* context, const Attributes& attributes, bool on_gpu)
      : context_(context), attributes_(attributes) {
    const auto* pool = context->device()->tensorflow_cpu_worker_threads();
    thread_pool = {pool->num_threads, [pool](std::function<void()> task) {
                     pool->workers->Schedule(std::move(task));
                   }};
    if (on_gpu) {
      gpu = {context->op_device_context()->stream()->platform_specific_handle().stream,
             [this](int64_t bytes) { return AllocateScratch(bytes); }};
    }
    inputs.reserve(context->num_inputs());
    for (int i = 0; i < context->num_inputs(); ++i) {
      const tf::Tensor& input = context->input(i);
      if (input.dtype() == tf::DT_RESOURCE) {
        const auto handles = input.unaligned_flat<tf::ResourceHandle>();
        for (int64_t k = 0; k < handles.size(); ++k) {
          handles_.push_back(&handles(k));
          const absl::Status status =
              tf::LookupResource(context, handles(k), &resources_.emplace_back());
          if (!status.ok()) ThrowUnavailableVariable(resources_.size() - 1);
        }
      } else {
        inputs.push_back(ToBuffer(input));
        input_indices_.push_back(i);
      }
    }
    LockVariables();
    variables.reserve(resources_.size());
    for (size_t i = 0; i < resources_.size(); ++i) variables.push_back(GetWritableBuffer(i));
  }

  std::vector<int64_t> GetInts(const char* name) const override {
    const auto found = attributes_.ints.find(name);
    return found == attributes_.ints.end() ? std::vector<int64_t>() : found->second;
  }

  std::string_view GetString(const char* name) const override {
    return attributes_.strings.at(name);
  }

  Buffer AllocateOutput(int index, DType dtype, const Shape& shape, int reuse) override {
    CheckOutput(index, dtype);
    tf::TensorShape tensor_shape;
    ThrowIfError(tf::TensorShape::BuildTensorShape(shape, &tensor_shape));
    tf::Tensor* output = nullptr;
    ThrowIfError(reuse < 0 ? context_->allocate_output(index, tensor_shape, &output)
                           : context_->forward_input_or_allocate_output(
                                 {input_indices_.at(reuse)}, index, tensor_shape, &output));
    return ToBuffer(*output);
  }

  void ForwardInput(int index, int input) override {
    CheckOutput(index, inputs.at(input).dtype);
    context_->set_output(index, context_->input(input_indices_[input]));
  }

  void ForwardSlice(int index, int input, int64_t offset, int64_t size) override {
    CheckOutput(index, inputs.at(input).dtype);
    context_->set_output(index,
                         context_->input(input_indices_[input]).Slice(offset, offset + size));
  }

 private:
  // A GPU allocator serves one stream, so any later user of this memory is queued after this call.
  void* AllocateScratch(int64_t bytes) {
    ThrowIfError(
        context_->allocate_temp(tf::DT_INT8, tf::TensorShape({bytes}), &scratch_.emplace_back()));
    return scratch_.back().data();
  }

  void CheckOutput(int index, DType dtype) const {
    KO_REQUIRE(index < context_->num_outputs() && dtype != DType::kOther &&
                   context_->expected_output_dtype(index) == kTypes[static_cast<int>(dtype)],
               "Output ", index, " must be declared as ", dtype, ".");
  }

  [[noreturn]] void ThrowUnavailableVariable(size_t variable) const {
    throw absl::FailedPreconditionError(
        absl::StrCat("Variable '", GetVariableName(variable),
                     "' is uninitialized, deleted or on another device."));
  }

  const std::string& GetVariableName(size_t variable) const { return handles_[variable]->name(); }

  // Locks in address order, as TensorFlow's own ops do, so that concurrent updates cannot deadlock.
  void LockVariables() {
    std::vector<std::pair<tf::Var*, size_t>> order;
    order.reserve(resources_.size());
    for (const auto& resource : resources_) order.emplace_back(resource.get(), order.size());
    std::sort(order.begin(), order.end());
    locks_.reserve(order.size());
    for (size_t i = 0; i < order.size(); ++i) {
      KO_REQUIRE(i == 0 || order[i].first != order[i - 1].first, "Variable '",
                 GetVariableName(order[i].second), "' is passed more than once.");
      order[i].first->mu()->lock();
      locks_.emplace_back(order[i].first);
    }
  }

  // Copies the buffer first if it is shared with an earlier read or a NumPy array. TensorFlow's
  // helper would also copy every embedding table in copy-on-read mode, although the exclusive lock
  // makes that unnecessary.
  Buffer GetWritableBuffer(size_t variable) {
    tf::Tensor* tensor = resources_[variable]->tensor();
    if (!resources_[variable]->is_initialized || !tensor->IsInitialized())
      ThrowUnavailableVariable(variable);
    Buffer buffer = ToBuffer(*tensor);
    // No kernel takes an int32 variable, which a GPU would keep in host memory.
    KO_REQUIRE(IsFloat(buffer.dtype) || buffer.dtype == DType::kInt8, "Variable '",
               GetVariableName(variable), "' has the unsupported dtype ",
               tf::DataTypeString(tensor->dtype()), ".");
    if (buffer.size > 0 && !tensor->RefCountIsOne()) {
      tf::Tensor copy;
      tf::AllocatorAttributes memory;
      memory.set_gpu_compatible(true);
      memory.set_nic_compatible(true);
      ThrowIfError(context_->allocate_temp(tensor->dtype(), tensor->shape(), &copy, memory));
      Copy(*this, buffer, copy.data());
      buffer.data = copy.data();
      *tensor = std::move(copy);
    }
    return buffer;
  }

  tf::OpKernelContext* context_;
  const Attributes& attributes_;
  std::vector<int> input_indices_;
  std::vector<tf::Tensor> scratch_;
  std::vector<const tf::ResourceHandle*> handles_;
  std::vector<tf::core::RefCountPtr<tf::Var>> resources_;
  std::vector<std::unique_ptr<tf::Var, Unlock>> locks_;
};

class Adapter final : public tf::OpKernel {
 public:
  explicit Adapter(tf::OpKernelConstruction* construction)
      : OpKernel(construction),
        kernel_(FindKernel(type_string_view().substr(kPrefix.size()))),
        attributes_(def()),
        on_gpu_(construction->device_type() == tf::DeviceType(tf::DEVICE_GPU)) {}

  void Compute(tf::OpKernelContext* context) override {
    try {
      TensorFlowCall call(context, attributes_, on_gpu_);
      RunKernel(kernel_, call);
    } catch (const absl::Status& status) {
      context->SetStatus(status);
    } catch (const std::bad_alloc&) {
      context->SetStatus(absl::ResourceExhaustedError("Out of host memory."));
    } catch (const std::runtime_error& error) {
      context->SetStatus(absl::InternalError(error.what()));
    } catch (const std::exception& error) {
      context->SetStatus(absl::InvalidArgumentError(error.what()));
    }
  }

 private:
  const Kernel kernel_;
  const Attributes attributes_;
  const bool on_gpu_;
};

void RegisterForDevice(const char* op_name, const char* device, const char* host_input) {
  tf::KernelDefBuilder definition(op_name);
  if (host_input) definition.HostMemory(host_input);
  tf::kernel_factory::OpKernelRegistrar(
      definition.Device(device).Build(), op_name,
      [](tf::OpKernelConstruction* construction) -> tf::OpKernel* {
        return new Adapter(construction);
      });
}

}  // namespace

RegisterWithTensorFlow::RegisterWithTensorFlow(const char* op_name, Devices devices,
                                               const char* host_input) {
  RegisterForDevice(op_name, tf::DEVICE_CPU, nullptr);
  // On a GPU, TensorFlow keeps resource handles in host memory and all other operands, including
  // int32, in device memory. In a build without CUDA, the "GPU" device is not an NVIDIA GPU.
  if (devices == kCpuAndGpu && tf::IsGoogleCudaEnabled())
    RegisterForDevice(op_name, tf::DEVICE_GPU, host_input);
}

}  // namespace keras_opt
