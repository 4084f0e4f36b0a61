// The kernels of an optimizer step. tf/step_ops.cc documents their inputs.
#include "cpu/step/step.h"
#include "core/slices.h"
#include "core/step/plan.h"
#include "cpu/sparse/sum_rows.h"
#include "cuda/kernels.h"
#include "kernels/copy.h"

namespace keras_opt {
namespace {

// Reads the inputs of a call in order: single tensors first, and then lists whose lengths follow
// from `flags`.
class InputReader {
 public:
  InputReader(const Call& call, const std::vector<int64_t>& flags)
      : next_(call.inputs.data()), end_(next_ + call.inputs.size()), flags_(flags) {}

  const Buffer& TakeFloat64(const char* name, size_t rank) {
    const Buffer& input = *next_++;
    KO_REQUIRE(input.dtype == DType::kFloat64 && input.shape.size() == rank, "`", name,
               "` must be float64 of rank ", rank, ". Received ", input.dtype, input.shape, ".");
    return input;
  }

  // Takes one buffer for each entry whose flags include all of `mask`.
  BufferList TakeList(const char* name, int64_t mask) {
    const int64_t count = CountEntries(name, mask);
    next_ += count;
    return {name, next_ - count, count};
  }

  // Takes one input, and returns its `slices`.
  std::vector<Buffer> TakeSlices(const char* name, const std::vector<int64_t>& slices) {
    KO_REQUIRE(next_ != end_, "`", name, "` is empty.");
    return ResolveSlices({*next_++}, slices, /*requires_alignment=*/false);
  }

  // As TakeList, from the end of the inputs.
  BufferList TakeLastList(const char* name, int64_t mask) {
    const int64_t count = CountEntries(name, mask);
    end_ -= count;
    return {name, end_, count};
  }

  std::vector<Buffer> CopyRemaining() const { return {next_, end_}; }

  BufferList TakeRemaining(const char* name) { return {name, next_, end_ - next_}; }

 private:
  int64_t CountEntries(const char* name, int64_t mask) const {
    int64_t count = 0;
    for (const int64_t flags : flags_) count += (flags & mask) == mask;
    KO_REQUIRE(count <= end_ - next_, "`", name, "` is too short for `flags`.");
    return count;
  }

  const Buffer* next_;
  const Buffer* end_;
  const std::vector<int64_t>& flags_;
};

void Measure(Call& call) {
  const std::vector<int64_t> flags = call.GetInts("flags");
  InputReader inputs(call, flags);
  const Buffer& unscale = inputs.TakeFloat64("unscale", 0);
  const BufferList gradients = inputs.TakeList("gradients", 0);
  const BufferList rows = inputs.TakeLastList("rows", kSparse | kHasAccumulator);
  const auto accumulators = ResolveSlices(inputs.CopyRemaining(), call.GetInts("slices"));
  const auto entries = PlanMeasure(flags, gradients, rows, {"accumulators", accumulators});
  const Buffer norms =
      call.AllocateOutput(0, DType::kFloat64, {static_cast<int64_t>(entries.size())});
  if (call.gpu) return cuda::Measure(*call.gpu, entries, unscale.as<double>(), norms.as<double>());
  cpu::Measure(call.thread_pool, entries, unscale.as<double>(), norms.as<double>());
}

Step CreateStep(std::string_view rule_name, int64_t slots, const Buffer& scalars,
                const Buffer& options) {
  const int rule = FindRule(rule_name);
  const int64_t count = kRuleArguments + kRules[rule].argument_count;
  KO_REQUIRE(scalars.size == count, "The rule ", rule_name, " takes ", count,
             " `scalars`. Received ", scalars.size, ".");
  KO_REQUIRE(kRules[rule].supports_slots(slots), "The rule ", rule_name,
             " does not support the `slots` mask ", slots, ".");
  KO_REQUIRE(options.shape[1] >= kOptionCount, "`options` must have at least ", kOptionCount,
             " columns. Received shape ", options.shape, ".");
  return {rule, scalars.as<double>(), options.as<double>(), options.shape[1], nullptr, nullptr};
}

void RunApply(const Call& call, const std::vector<Entry>& entries, const Step& step) {
  const RuleInfo& rule = kRules[step.rule];
  for (const Entry& entry : entries) {
    KO_REQUIRE(
        !rule.outputs_direction || !entry.has(kHasGradient) || entry.direction || !entry.size,
        "The rule ", rule.name, " requires the op ComputeDirections.");
  }
  if (call.gpu) return cuda::Apply(*call.gpu, entries, step);
  cpu::Apply(call.thread_pool, entries, step);
}

// Validates the operands that Apply and ComputeDirections share, and allocates `norms`.
std::pair<std::vector<Entry>, Step> PrepareApply(Call& call) {
  const std::vector<int64_t> flags = call.GetInts("flags");
  const int64_t count = flags.size();
  InputReader inputs(call, flags);
  const Buffer& scalars = inputs.TakeFloat64("scalars", 1);
  const Buffer& options = inputs.TakeFloat64("options", 2);
  const Buffer& clip_factors = inputs.TakeFloat64("clip_factors", 1);
  KO_REQUIRE(clip_factors.size == 0 || clip_factors.size == count,
             "`clip_factors` must be empty or have ", count, " elements. Received ",
             clip_factors.size, ".");
  Step step = CreateStep(call.GetString("rule"), call.GetInt("slots"), scalars, options);
  const std::vector<int64_t> gradient_slices = call.GetInts("gradient_slices");
  std::vector<Buffer> unstacked;
  if (!gradient_slices.empty()) unstacked = inputs.TakeSlices("gradients", gradient_slices);
  const BufferList gradients = gradient_slices.empty() ? inputs.TakeList("gradients", kHasGradient)
                                                       : BufferList("gradients", unstacked);
  const auto variables = ResolveSlices(call.variables, call.GetInts("slices"));
  auto entries =
      PlanApply({flags, call.GetInts("positions"), call.GetInts("decays"), call.GetInt("slots"),
                 options.shape[0], call.GetString("names"), step.rule},
                {"variables", variables}, gradients, inputs.TakeRemaining("rows"));
  const bool measure = call.GetInt("measure");
  const Buffer norms = call.AllocateOutput(0, DType::kFloat64, {measure ? count : 0});
  if (measure) step.norms = norms.as<double>();
  if (clip_factors.size > 0) step.clip_factors = clip_factors.as<double>();
  return {std::move(entries), step};
}

void Apply(Call& call) {
  const auto [entries, step] = PrepareApply(call);
  RunApply(call, entries, step);
}

void ComputeDirections(Call& call) {
  auto [entries, step] = PrepareApply(call);
  KO_REQUIRE(kRules[step.rule].outputs_direction && !entries.empty(),
             "Expected at least one weight, and a `rule` that outputs a direction. Received ",
             entries.size(), " weights and the rule ", kRules[step.rule].name, ".");
  const DType dtype = GetComputeType(entries[0].dtype);
  int64_t size = 0;
  for (const Entry& entry : entries) {
    KO_REQUIRE(entry.has(kHasGradient) && !entry.has(kLazy) && GetComputeType(entry.dtype) == dtype,
               "Each weight must have the compute type ", dtype,
               " and a gradient that is not lazy.");
    size += entry.size;
  }
  const Shape shape = call.GetInts("sizes");
  KO_REQUIRE(CountElements(shape.begin(), shape.end()) == size, "`sizes` must have the ", size,
             " elements of the weights. Received ", shape, ".");
  const Buffer directions = call.AllocateOutput(1, dtype, shape);
  int64_t offset = 0;
  for (Entry& entry : entries) {
    entry.direction = GetAddress(directions.data, dtype, offset);
    offset += entry.size;
  }
  RunApply(call, entries, step);
}

// The functional form of Apply. The weight and its slots are input tensors, and the updated values
// are new tensors.
void Update(Call& call) {
  const std::vector<int64_t> flags = {kHasGradient};
  InputReader inputs(call, flags);
  const Buffer& scalars = inputs.TakeFloat64("scalars", 1);
  const Buffer& options = inputs.TakeFloat64("options", 2);
  const BufferList gradient = inputs.TakeList("gradient", kHasGradient);
  enum { kScalars, kOptions, kGradient, kFirstValue };
  const int64_t count = call.inputs.size() - kFirstValue;
  KO_REQUIRE(count <= 1 + kMaxSlots, "`values` must contain a weight and at most ", kMaxSlots,
             " slots. Received ", count, " tensors.");
  const int64_t slots = (1 << (count - 1)) - 1;
  const Step step = CreateStep(call.GetString("rule"), slots, scalars, options);
  std::vector<Buffer> results;
  for (int i = 0; i < count; ++i) {
    const Buffer& value = call.inputs[kFirstValue + i];
    results.push_back(call.AllocateOutput(i, value.dtype, value.shape, kFirstValue + i));
  }
  const auto entries = PlanApply({flags, {0}, {1}, slots, options.shape[0], "var", step.rule},
                                 {"values", results}, gradient, {"rows", nullptr, 0});
  for (int i = 0; i < count; ++i) {
    Copy(call, call.inputs[kFirstValue + i], results[i].data);
  }
  RunApply(call, entries, step);
}

// The inputs are the values of each gradient, and then the indices of each. The outputs are the
// sums and the rows, in the same order.
void SumRows(Call& call) {
  const size_t count = call.inputs.size() / 2;
  const std::vector<int64_t> row_counts = call.GetInts("row_count");
  KO_REQUIRE(row_counts.size() == count, "`row_count` must have ", count, " elements. Received ",
             row_counts.size(), ".");
  std::istringstream owners{std::string(call.GetString("owner"))};
  std::vector<SparseGradient> gradients;
  gradients.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Buffer& values = call.inputs[i];
    const Buffer& indices = call.inputs[count + i];
    std::string owner;
    std::getline(owners, owner);
    KO_REQUIRE(
        indices.shape.size() == 1 && !values.shape.empty() && values.shape[0] == indices.size,
        "The sparse gradient of '", owner, "' must have one row of values for each index. ",
        "Received values of shape ", values.shape, " and indices of shape ", indices.shape, ".");
    gradients.push_back(
        {values, indices, row_counts[i] < 0 ? kNoRow : row_counts[i], owner,
         call.AllocateOutput(i, GetComputeType(values.dtype), values.shape),
         call.AllocateOutput(count + i, DType::kInt64, indices.shape).as<int64_t>()});
  }
  if (call.gpu) return cuda::SumRows(*call.gpu, gradients);
  cpu::SumRows(call.thread_pool, gradients);
}

bool IsSigned(const Call& call) {
  const int64_t slot = call.GetInt("slot");
  KO_REQUIRE(slot >= 0 && slot < kMaxSlots, "`slot` must be in [0, ", kMaxSlots, "). Received ",
             slot, ".");
  return kRules[FindRule(call.GetString("rule"))].is_signed(slot);
}

void EncodeState(Call& call) {
  const Buffer& values = call.inputs[0];
  const bool within_rows = call.GetInt("blocks_within_rows");
  const bool is_signed = IsSigned(call);
  const Buffer state =
      call.AllocateOutput(0, DType::kInt8, {GetInt8StateSize(values.shape, within_rows)});
  if (within_rows) state.as<int8_t>()[state.size - 1] = 0;
  cpu::EncodeState(call.thread_pool, GetInt8StateGrid(values.shape, within_rows), is_signed,
                   values.as<float>(), state.as<int8_t>());
}

void DecodeState(Call& call) {
  const Buffer& state = call.inputs[0];
  const Shape shape = call.GetInts("sizes");
  const bool within_rows = call.GetInt("blocks_within_rows");
  const bool is_signed = IsSigned(call);
  KO_REQUIRE(state.shape == Shape{GetInt8StateSize(shape, within_rows)}, "`state` of shape ",
             state.shape, " is not the int8 state of a weight of shape ", shape, ".");
  cpu::DecodeState(call.thread_pool, GetInt8StateGrid(shape, within_rows), is_signed,
                   state.as<int8_t>(), call.AllocateOutput(0, DType::kFloat32, shape).as<float>());
}

const RegisterKernel kKernels[] = {{"Measure", Measure},
                                   {"Apply", Apply},
                                   {"ComputeDirections", ComputeDirections},
                                   {"Update", Update},
                                   {"SumRows", SumRows},
                                   {"SumRowsN", SumRows},
                                   {"EncodeState", EncodeState},
                                   {"DecodeState", DecodeState}};

}  // namespace
}  // namespace keras_opt
