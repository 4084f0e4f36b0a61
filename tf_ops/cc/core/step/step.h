// The plan of a step, as plain data that every back end can execute.
#ifndef KERAS_OPT_CORE_STEP_STEP_H_
#define KERAS_OPT_CORE_STEP_STEP_H_

#include "core/step/abi.h"
#include "core/types.h"

namespace keras_opt {

constexpr int kMaxSlots = 3;
// The number of elements that are converted together and share an exponent in int8 state.
constexpr int64_t kBlockSize = 256;
// The padding value at the end of a sorted list of row indices.
constexpr int64_t kNoRow = 0x7fffffffffffffff;

// Returns the index that std::lower_bound would find. NVRTC has no standard library.
template <class T>
KO_INLINE int64_t LowerBound(const T* sorted, int64_t count, T value) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (sorted[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A view of an array as lines of equal width, each divided into blocks. A flat array is one line.
struct Grid {
  int64_t lines;
  int64_t width;

  KO_INLINE int64_t blocks_per_line() const { return CeilDiv(width, kBlockSize); }
  KO_INLINE int64_t blocks() const { return lines * blocks_per_line(); }
};

enum class TraversalMode : int32_t {
  kFlat,
  kAllRows,
  kGradientRows,  // Line i is row `rows[i]`.
  kGatheredRows,  // One line holds all rows in `rows`. Only the CUDA back end selects this.
};

// One weight, with its gradient and state. Absent arrays are null.
struct Entry {
  int32_t flags;
  int32_t position;     // The row of the options table.
  int32_t decay_count;  // The number of times that decoupled weight decay applies.
  TraversalMode traversal;
  Grid grid;
  int64_t size;
  int64_t row_count;
  int64_t row_width;
  int64_t matrix_rows, matrix_columns;  // The last two dimensions if factored, and otherwise 0.

  DType dtype;
  DType gradient_dtype;
  DType slot_dtype;
  // The mask of the slots that have one value for each row, in the compute type.
  int32_t row_slots;
  const void* gradient;
  const int64_t* rows;  // Sorted and unique, one for each row of a sparse gradient.
  int64_t gradient_rows;
  void* weight;
  void* master;  // Has `master_dtype()`, as does `average_master`.
  // An int8 slot holds `size` codes followed by one exponent for each block.
  void* slots[kMaxSlots];
  void* accumulator;  // Has the compute type.
  void* average;
  void* average_master;
  // Receives the result of a rule with kOutputsDirection, or zeros where the rule is not applied.
  // It has the compute type.
  void* direction;
  // If the arrays hold gathered rows, the original index of each element, modulo 2^32.
  const int32_t* element_indices;

  KO_INLINE bool has(Flag flag) const { return (flags & flag) != 0; }

  KO_INLINE DType master_dtype() const {
    return has(kHasCorrection) ? DType::kInt8 : DType::kFloat32;
  }

  // Returns whether the weight is stored in 24 or 16 bits, with stochastic rounding.
  KO_INLINE bool rounds_weight() const {
    return has(kHasCorrection) || has(kRoundWeightStochastically);
  }

  KO_INLINE bool is_factored() const { return matrix_columns > 0; }

  KO_INLINE bool is_row_slot(int slot) const { return row_slots >> slot & 1; }

  // Returns the mask of the slots that are present.
  KO_INLINE int32_t slot_mask() const {
    return (slots[0] != nullptr) | (slots[1] != nullptr) << 1 | (slots[2] != nullptr) << 2;
  }

  // Returns the index of the first gradient row at or after `row`.
  KO_INLINE int64_t FindRow(int64_t row) const { return LowerBound(rows, gradient_rows, row); }
};

// The operands that all entries of one call share. The pointers refer to device memory.
struct Step {
  int32_t rule;  // The index in KO_RULES.
  const double* scalars;
  const double* options;
  int64_t option_stride;
  const double* clip_factors;  // One for each entry, or null.
  double* norms;               // Receives one for each entry, or null.
};

// The arguments of a rule while Decide computes them, indexed by the rule's Argument enum.
struct RuleArguments {
  double* values;
  double learning_rate;

  template <class Argument>
  KO_INLINE double& operator[](Argument argument) const {
    return values[static_cast<int>(argument)];
  }
};

// The values from which a rule is constructed. See core/rules/rules.inc.
struct RuleInputs {
  const double* arguments;
  double learning_rate;
  double scale;  // The weight's `learning_rate_scale`, times its trust ratio.
  // The weight's decoupled decay, for a rule that applies it and has a `decay_count` of 0.
  double weight_decay = 0;

  KO_INLINE double rate() const { return learning_rate * scale; }
  // Returns one of the arguments that the rule declares with KO_ARGUMENTS.
  template <class Argument>
  KO_INLINE double operator[](Argument argument) const {
    return arguments[static_cast<int>(argument)];
  }
};

// The functions below generate the random bits for stochastic rounding. The bits depend only on the
// step count and the element, so runs are reproducible and replicas agree. Element i of a block
// uses the top bits of `seed + i * kNoiseStride`.
constexpr uint32_t kNoiseStride = 0x9e3779b9;

KO_INLINE uint64_t MixBits(uint64_t x) {
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
  return x ^ (x >> 32);
}

KO_INLINE uint64_t MakeNoiseKey(double step, int32_t position) {
  const uint64_t count = step > 0 && step < 0x1p63 ? static_cast<uint64_t>(step) : 0;
  return MixBits(MixBits(count + 1) + position);
}

KO_INLINE uint32_t MakeNoiseSeed(uint64_t key, int64_t first_element, int slot) {
  return static_cast<uint32_t>(MixBits(key + first_element * kMaxSlots + slot));
}

// Element i of a weight uses `seed + i * kNoiseStride`, in any traversal. Its average uses the same
// bits, so that equal values stay equal.
KO_INLINE uint32_t MakeWeightNoiseSeed(uint64_t key) {
  return static_cast<uint32_t>(MixBits(~key));
}

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_STEP_STEP_H_
