#include "core/step/plan.h"

#include <algorithm>

#include "core/step/factors.h"

namespace keras_opt {
namespace {

// The maximum number of times that one variable may be listed in a step.
constexpr int64_t kMaxDecayCount = 1 << 16;
constexpr int32_t kMasterFlags = kHasMaster | kHasCorrection | kRoundWeightStochastically;

// Prints line `index` of `lines`. The lookup is deferred until an error message requires it.
struct EntryName {
  std::string_view lines;
  size_t index;
};

std::ostream& operator<<(std::ostream& out, EntryName name) {
  std::istringstream lines{std::string(name.lines)};
  std::string line;
  for (size_t i = 0; i <= name.index; ++i) {
    if (!std::getline(lines, line)) return out << "weight " << name.index;
  }
  return out << "'" << line << "'";
}

Entry CreateEntry(int64_t flags, const Buffer& weight, EntryName name) {
  KO_REQUIRE(IsFloat(weight.dtype), "Expected ", name, " to be of a floating-point type. Received ",
             weight.dtype, ".");
  Entry entry = {};
  entry.flags = static_cast<int32_t>(flags);
  entry.dtype = entry.slot_dtype = weight.dtype;
  entry.size = weight.size;
  const Grid rows = GetInt8StateGrid(weight.shape, weight.size > 0);
  entry.row_count = weight.shape.empty() ? 1 : weight.shape[0];
  entry.row_width = rows.width;
  entry.grid = {1, entry.size};
  return entry;
}

void AddGradient(Entry& entry, const Buffer& weight, const Buffer& gradient, BufferList& rows,
                 EntryName name) {
  const DType compute = GetComputeType(weight.dtype);
  KO_REQUIRE((entry.has(kSparse) ? gradient.dtype : GetComputeType(gradient.dtype)) == compute,
             "The gradient of ", name, " is ", gradient.dtype, ", but the variable is ",
             weight.dtype, ".");
  entry.gradient = gradient.data;
  entry.gradient_dtype = gradient.dtype;
  Shape expected;
  if (entry.has(kSparse)) {
    const Buffer& indices = rows.Take();
    KO_REQUIRE(!weight.shape.empty() && indices.shape.size() == 1 && indices.dtype == DType::kInt64,
               "A sparse gradient of ", name,
               " requires an int64 vector of rows and a variable that is not a scalar.");
    entry.rows = indices.as<int64_t>();
    entry.gradient_rows = indices.size;
    expected = weight.shape;
    expected[0] = indices.size;
  }
  KO_REQUIRE(gradient.shape == (entry.has(kSparse) ? expected : weight.shape), "The gradient of ",
             name, " has shape ", gradient.shape, ", but the variable has shape ", weight.shape,
             ".");
}

void* ValidateState(const Buffer& state, DType dtype, const Shape& shape, const char* role,
                    EntryName name) {
  KO_REQUIRE(state.dtype == dtype && state.shape == shape, "Expected the ", role, " of ", name,
             " to be ", dtype, shape, ". Received ", state.dtype, state.shape, ".");
  return state.data;
}

void AddSlots(Entry& entry, const Buffer& weight, int64_t slot_mask, BufferList& variables,
              EntryName name) {
  bool first = true;
  for (int k = 0; k < kMaxSlots; ++k) {
    if (!(slot_mask >> k & 1)) continue;
    const Buffer& slot = variables.Take();
    const DType compute = GetComputeType(weight.dtype);
    if (entry.is_row_slot(k)) {
      if (first) entry.slot_dtype = compute;
      entry.slots[k] = ValidateState(slot, compute, {entry.row_count}, "row-wise state", name);
      continue;
    }
    const bool is_compatible = GetComputeType(slot.dtype) == compute ||
                               (slot.dtype == DType::kInt8 && compute == DType::kFloat32);
    if (first) entry.slot_dtype = is_compatible ? slot.dtype : compute;
    first = false;
    entry.slots[k] =
        entry.slot_dtype == DType::kInt8
            ? ValidateState(slot, DType::kInt8,
                            {GetInt8StateSize(weight.shape, entry.has(kBlocksWithinRows))}, "state",
                            name)
            : ValidateState(slot, entry.slot_dtype, weight.shape, "state", name);
  }
  if (entry.slot_dtype == DType::kInt8) {
    entry.flags |= kRoundStochastically;
    KO_REQUIRE(!entry.has(kLazy) || entry.has(kBlocksWithinRows), "A lazy update of ", name,
               " requires int8 state with `blocks_within_rows`.");
  } else if (entry.slot_dtype != DType::kBFloat16) {
    entry.flags &= ~kRoundStochastically;
  }
}

void AddFactoredSlots(Entry& entry, const Buffer& weight, BufferList& variables, EntryName name) {
  const size_t rank = weight.shape.size();
  KO_REQUIRE(rank >= 2, "Factored state requires at least 2 axes, but ", name, " has shape ",
             weight.shape, ".");
  entry.matrix_rows = weight.shape[rank - 2];
  entry.matrix_columns = weight.shape[rank - 1];
  entry.slot_dtype = GetComputeType(weight.dtype);
  entry.flags &= ~kRoundStochastically;
  for (const FactoredSlot k : {kRowSlot, kColumnSlot}) {
    Shape shape = weight.shape;
    shape.erase(shape.end() - (k == kRowSlot ? 1 : 2));
    entry.slots[k] = ValidateState(variables.Take(), entry.slot_dtype, shape, "state", name);
  }
}

void ChooseTraversal(Entry& entry) {
  if (entry.has(kLazy) && !entry.has(kHasAccumulator) && !entry.has(kHasAverage)) {
    entry.traversal = TraversalMode::kGradientRows;
    entry.grid = {entry.gradient_rows, entry.row_width};
  } else if (entry.has(kLazy) || entry.has(kBlocksWithinRows)) {
    entry.traversal = TraversalMode::kAllRows;
    entry.grid = {entry.row_count, entry.row_width};
  }
}

void CheckFlags(int64_t flags) {
  const auto implies = [&](Flag a, Flag b) { return !(flags & a) || (flags & b); };
  KO_REQUIRE((flags & ~int64_t{kAllFlags}) == 0 && implies(kSparse, kHasGradient) &&
                 implies(kLazy, kSparse) && __builtin_popcount(flags & kMasterFlags) <= 1,
             "`flags` contains the invalid value ", flags, ".");
}

}  // namespace

int64_t CountElements(Shape::const_iterator first, Shape::const_iterator end) {
  if (std::find(first, end, 0) != end) return 0;
  int64_t product = 1;
  for (; first != end; ++first) {
    KO_REQUIRE(
        *first > 0 && !__builtin_mul_overflow(product, *first, &product) && product < kNoRow / 16,
        "A shape has a dimension that is negative or too large.");
  }
  return product;
}

int FindRule(std::string_view name) {
  const auto rule = std::find_if(std::begin(kRules), std::end(kRules),
                                 [&](const RuleInfo& rule) { return name == rule.name; });
  KO_REQUIRE(rule != std::end(kRules), "There is no `rule` named '", name, "'.");
  return rule - kRules;
}

Grid GetInt8StateGrid(const Shape& shape, bool blocks_within_rows) {
  const int64_t size = CountElements(shape.begin(), shape.end());
  if (!blocks_within_rows || shape.empty() || size == 0) return {1, size};
  return {shape[0], size / shape[0]};
}

int64_t GetInt8StateSize(const Shape& shape, bool blocks_within_rows) {
  const Grid grid = GetInt8StateGrid(shape, blocks_within_rows);
  return grid.lines * grid.width + grid.blocks() + blocks_within_rows;
}

std::vector<Entry> PlanMeasure(const std::vector<int64_t>& flags, BufferList gradients,
                               BufferList rows, BufferList accumulators) {
  std::vector<Entry> entries;
  entries.reserve(flags.size());
  for (const int64_t entry_flags : flags) {
    const EntryName name{"", entries.size()};
    CheckFlags(entry_flags);
    const Buffer& gradient = gradients.Take();
    // Without an accumulator, the norm of a sparse gradient does not depend on its row indices.
    const bool accumulates = entry_flags & kHasAccumulator;
    const Buffer& reference = accumulates ? accumulators.Take() : gradient;
    Entry entry =
        CreateEntry(kHasGradient | (accumulates ? entry_flags & (kSparse | kHasAccumulator) : 0),
                    reference, name);
    AddGradient(entry, reference, gradient, rows, name);
    if (accumulates) {
      entry.accumulator = ValidateState(reference, GetComputeType(reference.dtype), reference.shape,
                                        "accumulator", name);
    }
    entries.push_back(entry);
  }
  for (const BufferList& list : {gradients, rows, accumulators}) list.CheckAllTaken();
  return entries;
}

std::vector<Entry> PlanApply(const ApplyLayout& layout, BufferList variables, BufferList gradients,
                             BufferList rows) {
  const size_t count = layout.flags.size();
  KO_REQUIRE(layout.positions.size() == count && layout.decay_count.size() == count,
             "`flags`, `positions` and `decays` must have the same length.");
  std::vector<Entry> entries;
  entries.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const EntryName name{layout.names, i};
    CheckFlags(layout.flags[i]);
    const Buffer& weight = variables.Take();
    Entry entry = CreateEntry(layout.flags[i], weight, name);
    KO_REQUIRE(layout.positions[i] >= 0 && layout.positions[i] < layout.option_rows,
               "`positions` contains ", layout.positions[i], ", which is not a row of `options`.");
    KO_REQUIRE(layout.decay_count[i] >= 0 && layout.decay_count[i] <= kMaxDecayCount,
               "`decays` must be in [0, ", kMaxDecayCount, "]. Received ", layout.decay_count[i],
               ".");
    KO_REQUIRE(!(entry.flags & kMasterFlags) || IsHalf(weight.dtype),
               "A master weight requires a half-precision variable, but ", name, " is ",
               weight.dtype, ".");
    entry.position = layout.positions[i];
    entry.decay_count = layout.decay_count[i];
    const auto take = [&](DType dtype, const char* role) {
      return ValidateState(variables.Take(), dtype, weight.shape, role, name);
    };
    const auto take_master = [&] {
      const bool has_master = entry.has(kHasMaster) || entry.has(kHasCorrection);
      return has_master ? take(entry.master_dtype(), "master") : nullptr;
    };
    entry.weight = weight.data;
    entry.master = take_master();
    if (entry.has(kHasGradient)) {
      AddGradient(entry, weight, gradients.Take(), rows, name);
      if (kRules[layout.rule].is_factored) {
        AddFactoredSlots(entry, weight, variables, name);
      } else {
        entry.row_slots = kRules[layout.rule].row_slots & layout.slots;
        AddSlots(entry, weight, layout.slots, variables, name);
      }
    }
    if (entry.has(kHasAccumulator)) {
      entry.accumulator = take(GetComputeType(weight.dtype), "accumulator");
    }
    if (entry.has(kHasAverage)) {
      entry.average = take(weight.dtype, "average");
      entry.average_master = take_master();
    }
    ChooseTraversal(entry);
    entries.push_back(entry);
  }
  for (const BufferList& list : {variables, gradients, rows}) list.CheckAllTaken();
  return entries;
}

}  // namespace keras_opt
