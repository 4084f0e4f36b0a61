// Validates the operands of a step against each other, and arranges them as entries. It reads only
// shapes and dtypes, so it is independent of the device.
#ifndef KERAS_OPT_CORE_STEP_PLAN_H_
#define KERAS_OPT_CORE_STEP_PLAN_H_

#include "core/call.h"
#include "core/rules/table.h"
#include "core/step/step.h"

namespace keras_opt {

// Iterates over the buffers of one list input.
class BufferList {
 public:
  BufferList(const char* name, const Buffer* first, int64_t count)
      : name_(name), next_(first), end_(first + count) {}
  BufferList(const char* name, const std::vector<Buffer>& buffers)
      : BufferList(name, buffers.data(), buffers.size()) {}

  const Buffer& Take() {
    KO_REQUIRE(next_ != end_, "`", name_, "` is too short for `flags`.");
    return *next_++;
  }

  void CheckAllTaken() const {
    KO_REQUIRE(next_ == end_, "`", name_, "` is too long for `flags`.");
  }

 private:
  const char* name_;
  const Buffer* next_;
  const Buffer* end_;
};

// Returns the product of the dimensions, or throws if one is negative or the product too large.
int64_t CountElements(Shape::const_iterator first, Shape::const_iterator end);

// Returns the index in kRules of the rule called `name`.
int FindRule(std::string_view name);

// Returns the division into blocks of int8 state for a weight of this shape.
Grid GetInt8StateGrid(const Shape& shape, bool blocks_within_rows);

// Returns the size of that state in bytes. `blocks_within_rows` adds one padding byte, so that the
// two layouts never have the same size and a checkpoint of one cannot be restored into the other.
int64_t GetInt8StateSize(const Shape& shape, bool blocks_within_rows);

std::vector<Entry> PlanMeasure(const std::vector<int64_t>& flags, BufferList gradients,
                               BufferList rows, BufferList accumulators);

struct ApplyLayout {
  std::vector<int64_t> flags, positions, decay_count;  // One for each entry.
  // The mask of the slots that are present.
  int64_t slots;
  int64_t option_rows;
  std::string_view names;  // One line for each entry.
  int rule;                // The index in kRules.
};

// Each entry consumes these from `variables`, where present: the weight, its master, the slots
// (only with a gradient), the accumulator, the average and the master of the average.
std::vector<Entry> PlanApply(const ApplyLayout& layout, BufferList variables, BufferList gradients,
                             BufferList rows);

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_STEP_PLAN_H_
