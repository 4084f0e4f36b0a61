// Runs the CPU kernels on std::thread for ThreadSanitizer, which cannot observe the locks inside
// TensorFlow's pool. Each kernel must use several threads, and match the single-threaded result bit
// for bit.
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <thread>

#include "core/call.h"
#include "core/step/step.h"

namespace keras_opt {
namespace {

using Bytes = std::vector<char>;
using Attributes = std::map<std::string, std::vector<int64_t>>;

// The sizes are odd so that task boundaries fall inside a row and inside a vector.
constexpr int64_t kRows = 1003, kWidth = 601;
const Shape kTable = {kRows, kWidth};

class ThreadedCall final : public Call {
 public:
  explicit ThreadedCall(int threads) {
    thread_pool = {threads, [this](auto task) { threads_.emplace_back(std::move(task)); }};
  }

  std::vector<int64_t> GetInts(const char* name) const override {
    return ints_.count(name) ? ints_.at(name) : std::vector<int64_t>();
  }

  std::string_view GetString(const char*) const override { return text_; }

  Buffer AllocateOutput(int, DType dtype, const Shape& shape, int) override {
    return MakeZeros(dtype, shape);
  }

  void ForwardInput(int, int) override {}

  Buffer MakeZeros(DType dtype, const Shape& shape) {
    Buffer buffer = {nullptr, dtype, shape, 1};
    for (const int64_t length : shape) buffer.size *= length;
    buffer.data = memory_.emplace_back(buffer.bytes()).data();
    return buffer;
  }

  template <class T, class Function>
  Buffer MakeFilled(DType dtype, const Shape& shape, Function element) {
    const Buffer buffer = MakeZeros(dtype, shape);
    for (int64_t i = 0; i < buffer.size; ++i) buffer.as<T>()[i] = element(i);
    return buffer;
  }

  Buffer MakeFloats(const Shape& shape = kTable) {
    return MakeFilled<float>(DType::kFloat32, shape,
                             [](int64_t i) { return (i % 97 + 1) / 32.0f; });
  }

  Buffer MakeDoubles(const Shape& shape, const std::vector<double>& cycle = {0.5}) {
    return MakeFilled<double>(DType::kFloat64, shape,
                              [&](auto i) { return cycle[i % cycle.size()]; });
  }

  // `text` is the value of every string attribute.
  void Run(const char* kernel, std::vector<Buffer> operands, Attributes ints,
           const char* text = "") {
    inputs = std::move(operands);
    ints_ = std::move(ints);
    text_ = text;
    FindKernel(kernel)(*this);
    // This read precedes the joins, so that it races with a kernel that returns too early.
    results = memory_;
    for (std::thread& thread : threads_) thread.join();
    KO_REQUIRE(thread_pool.count == 1 || !threads_.empty(), kernel, " ran on one thread.");
  }

  std::deque<Bytes> results;

 private:
  Attributes ints_;
  std::string_view text_;
  std::deque<Bytes> memory_;
  std::vector<std::thread> threads_;
};

void Apply(ThreadedCall& c, const char* rule, int argument_count, int64_t flags, DType state,
           const Shape& table = kTable, const std::vector<Shape>& slot_shapes = {}) {
  const bool within_rows = flags & kBlocksWithinRows;
  const Grid grid = within_rows ? Grid{table[0], table[1]} : Grid{1, table[0] * table[1]};
  const Shape codes = {table[0] * table[1] + grid.blocks() + within_rows};
  c.variables = {c.MakeFloats(table)};
  for (int k = 0; k < 2; ++k) {
    const Shape& shape = slot_shapes.empty() ? table : slot_shapes[k];
    c.variables.push_back(c.MakeZeros(state, state == DType::kInt8 ? codes : shape));
  }
  for (const Flag extra : {kHasAccumulator, kHasAverage}) {
    if (flags & extra) c.variables.push_back(c.MakeFloats(table));
  }
  std::vector<double> scalars = {kUpdate, 1, 1, 0, 0.1, 1, 0.9, 0};
  scalars.resize(kRuleArguments + argument_count, 0.5);
  const int64_t rows = flags & kSparse ? table[0] / 2 : table[0];
  std::vector<Buffer> inputs = {c.MakeDoubles({kRuleArguments + argument_count}, scalars),
                                c.MakeDoubles({1, kOptionCount}), c.MakeDoubles({1}),
                                c.MakeFloats({rows, table[1]})};
  if (flags & kSparse) {
    inputs.push_back(
        c.MakeFilled<int64_t>(DType::kInt64, {rows}, [](auto i) { return i + i / 2; }));
  }
  c.Run("Apply", inputs,
        {{"flags", {flags | kHasGradient}},
         {"positions", {0}},
         {"decays", {1}},
         {"slots", {0b11}},
         {"measure", {1}}},
        rule);
}

void CheckThreadIndependence(const std::string& name,
                             const std::function<void(ThreadedCall&)>& run) {
  std::printf("%s\n", name.c_str());
  ThreadedCall single_threaded(1), multi_threaded(4);
  run(single_threaded);
  run(multi_threaded);
  KO_REQUIRE(single_threaded.results == multi_threaded.results, name,
             " depends on the number of threads.");
}

void CheckSteps() {
  constexpr int64_t kLazyRows = kSparse | kLazy | kBlocksWithinRows;
  constexpr int64_t kExtras = kHasAccumulator | kResetsAccumulator | kHasAverage;
  CheckThreadIndependence("Adam", [](auto& c) { Apply(c, "Adam", 7, 0, DType::kFloat32); });
  CheckThreadIndependence("Lamb", [](auto& c) { Apply(c, "Lamb", 5, kExtras, DType::kBFloat16); });
  CheckThreadIndependence("Sparse", [](auto& c) { Apply(c, "Adam", 7, kSparse, DType::kInt8); });
  CheckThreadIndependence("Lazy", [](auto& c) { Apply(c, "Adam", 7, kLazyRows, DType::kInt8); });
  CheckThreadIndependence("Lazy short rows", [](auto& c) {
    Apply(c, "Adam", 7, kSparse | kLazy, DType::kFloat32, {30001, 3});
  });
  CheckThreadIndependence(
      "Lazy sums", [](auto& c) { Apply(c, "Adam", 7, kLazyRows | kExtras, DType::kFloat32); });
  CheckThreadIndependence("Factored", [](auto& c) {
    Apply(c, "FactoredAdafactor", 6, 0, DType::kFloat32, kTable, {{kRows}, {kWidth}});
  });
  CheckThreadIndependence("Row-wise", [](auto& c) {
    Apply(c, "RowwiseAdam", 7, kSparse, DType::kFloat32, kTable, {kTable, {kRows}});
  });
  CheckThreadIndependence("Measure", [](auto& c) {
    c.Run("Measure", {c.MakeDoubles({}), c.MakeFloats(), c.MakeFloats()}, {{"flags", {1, 1}}});
  });
  CheckThreadIndependence("Update", [](auto& c) {
    c.Run("Update",
          {c.MakeDoubles({10}, {kUpdate}), c.MakeDoubles({1, 3}), c.MakeFloats(), c.MakeFloats()},
          {}, "Sgd");
  });
  CheckThreadIndependence("SumRows", [](ThreadedCall& c) {
    const auto indices =
        c.MakeFilled<int32_t>(DType::kInt32, {kRows}, [](auto i) { return i % 499; });
    c.Run("SumRows", {c.MakeFloats(), indices}, {{"row_count", {kRows}}});
  });
  CheckThreadIndependence("EncodeState", [](auto& c) {
    c.Run("EncodeState", {c.MakeFloats()}, {{"slot", {0}}, {"blocks_within_rows", {1}}}, "Adam");
  });
}

void CheckClipping() {
  for (const int64_t axis : {0, 1, -1}) {
    // An `axis` of -1 reduces both axes.
    const Attributes axes = {{"axes", axis < 0 ? Shape{0, 1} : Shape{axis}}, {"invert_axes", {0}}};
    const Shape norms = {axis == 1 ? kRows : 1, axis == 0 ? kWidth : 1};
    CheckThreadIndependence("ClipByNorm", [&](auto& c) {
      c.Run("ClipByNorm", {c.MakeFloats(), c.MakeDoubles({})}, axes);
    });
    CheckThreadIndependence("ClipByNormGrad", [&](auto& c) {
      c.Run("ClipByNormGrad",
            {c.MakeFloats(), c.MakeFloats(), c.MakeDoubles({}), c.MakeDoubles(norms, {2}),
             c.MakeDoubles(norms)},
            axes);
    });
  }
  CheckThreadIndependence("ClipByGlobalNorm", [](auto& c) {
    c.Run("ClipByGlobalNorm",
          {c.MakeFloats(), c.MakeFloats({7}), c.MakeFloats(), c.MakeDoubles({})},
          {{"batch_dims", {0}}});
  });
  CheckThreadIndependence("ClipByValue", [](auto& c) {
    c.Run("ClipByValue", {c.MakeFloats(), c.MakeZeros(DType::kFloat32, {}), c.MakeFloats({kWidth})},
          {});
  });
  for (const char* wrt : {"t", "clip_value_max"}) {
    CheckThreadIndependence("ClipByValueGrad", [&](auto& c) {
      const Buffer low = c.MakeZeros(DType::kFloat32, {});
      c.Run("ClipByValueGrad", {c.MakeFloats(), c.MakeFloats(), low, c.MakeFloats({kWidth})}, {},
            wrt);
    });
  }
}

}  // namespace
}  // namespace keras_opt

int main() {
  keras_opt::CheckSteps();
  keras_opt::CheckClipping();
}
