// The loop that applies an update rule to one strip and prefetches a later strip.
#if defined(KERAS_OPT_CPU_STEP_RULE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_STEP_RULE_INL_H_
#undef KERAS_OPT_CPU_STEP_RULE_INL_H_
#else
#define KERAS_OPT_CPU_STEP_RULE_INL_H_
#endif

#include <array>
#include <new>

#include "cpu/step/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

#include "core/rules/rules.inc"

// Prefetches the arrays of an entry. The prefetches of four arrays are interleaved with the loop of
// the rule, which is cheaper than issuing them in one burst for each strip. Those are either four
// arrays of T, or two arrays of T and two quantized slots.
template <class T>
class Prefetcher {
 public:
  static constexpr int kInterleavedCount = 4;

  Prefetcher(const Entry& entry, bool is_quantized)
      : max_full_width_count_(is_quantized ? 2 : kInterleavedCount) {
    if (!entry.has(kSparse)) Add(entry.gradient, entry.gradient_dtype);
    Add(entry.master, entry.master_dtype());
    Add(entry.weight, entry.dtype);
    if (entry.is_factored()) return;
    int quantized_count = 0;
    for (int k = 0; k < kMaxSlots; ++k) {
      void* slot = entry.is_row_slot(k) ? nullptr : entry.slots[k];
      if (slot && is_quantized && quantized_count < 2) {
        std::fill(interleaved_ + 2 + quantized_count++, interleaved_ + kInterleavedCount,
                  MakeArray(slot, entry.slot_dtype));
      } else {
        Add(slot, entry.slot_dtype);
      }
    }
  }

  // Prefetches `size` elements at `offset` of the arrays that are not interleaved, and returns the
  // addresses for PrefetchInterleaved.
  KO_INLINE std::array<uintptr_t, kInterleavedCount> BeginStrip(int64_t offset,
                                                                int64_t size) const {
    for (int k = 0; k < burst_count_; ++k) {
      const auto [start, width] = burst_arrays_[k];
      for (int64_t byte = 0; byte < size * width; byte += 64)
        Prefetch(start + offset * width + byte);
    }
    std::array<uintptr_t, kInterleavedCount> interleaved;
#pragma GCC unroll 4
    for (int k = 0; k < kInterleavedCount; ++k)
      interleaved[k] = interleaved_[k].start + offset * interleaved_[k].width;
    return interleaved;
  }

  template <bool kIsQuantized>
  static KO_INLINE void PrefetchInterleaved(
      const std::array<uintptr_t, kInterleavedCount>& interleaved, int64_t i) {
#pragma GCC unroll 4
    for (int k = 0; k < kInterleavedCount; ++k)
      Prefetch(interleaved[k] + i * (kIsQuantized && k >= 2 ? 2 : sizeof(T)));
  }

 private:
  // Addresses are integers because they may lie past the end of their array.
  struct Array {
    uintptr_t start;
    int64_t width;
  };

  static Array MakeArray(const void* data, DType dtype) {
    return {reinterpret_cast<uintptr_t>(data), GetByteWidth(dtype)};
  }

  static KO_INLINE void Prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }

  void Add(const void* data, DType dtype) {
    if (!data) return;
    if (GetByteWidth(dtype) == sizeof(T) && full_width_count_ < max_full_width_count_) {
      std::fill(interleaved_ + full_width_count_++, interleaved_ + kInterleavedCount,
                MakeArray(data, dtype));
    } else {
      burst_arrays_[burst_count_++] = MakeArray(data, dtype);
    }
  }

  const int max_full_width_count_;
  Array interleaved_[kInterleavedCount] = {};
  Array burst_arrays_[3 + kMaxSlots];
  int full_width_count_ = 0;
  int burst_count_ = 0;
};

// The operands of one strip, padded to whole vectors.
template <class T>
struct StripOperands {
  int64_t size;
  std::array<uintptr_t, Prefetcher<T>::kInterleavedCount> prefetch_addresses;
  const T* gradient;
  const T* weight;
  void* slots[kMaxSlots];  // Values of T, or bfloat16 bits if quantized.
  uint64_t noise_key;
  int64_t offset;
  int dropped_bits;
  T* new_weight;
  // If not null, accumulates the squares of the gradient. This overlaps with the latency of the
  // division in the rule.
  SquareAccumulator<float>* squares;
  // The norm pass writes the direction here, and does not write the slots.
  T* direction;
};

// The only loop that is compiled for each rule and set of slots.
template <class T, class Rule, int kSlots, bool kIsNormPass, bool kIsQuantized>
void RunRule(const void* erased_rule, const GradientPreprocessor<T>& shared_preprocessor,
             const StripOperands<T>& operands) {
  using V = Batch<T>;
  // Local copies let the compiler assume that no store aliases them.
  const Rule rule = *static_cast<const Rule*>(erased_rule);
  const GradientPreprocessor<T> preprocessor = shared_preprocessor;
  const StripOperands<T> strip = operands;
  SquareAccumulator<float> squares;
  if (strip.squares) squares = *strip.squares;
  [[maybe_unused]] StochasticRounder rounders[kMaxSlots];
  for (int64_t i = 0; i < strip.size; i += V::kCount) {
    if (V::kCount * sizeof(T) == 64 || i * sizeof(T) % 64 == 0) {
      Prefetcher<T>::template PrefetchInterleaved<kIsQuantized>(strip.prefetch_addresses, i);
    }
    if (kIsQuantized && KO_UNLIKELY(i % kBlockSize == 0)) {
#pragma GCC unroll 3
      for (int k = 0; k < kMaxSlots; ++k) {
        rounders[k] = StochasticRounder(MakeNoiseSeed(operands.noise_key, operands.offset + i, k),
                                        kNoiseStride);
      }
    }
    if constexpr (sizeof(T) == 4) {
      if (strip.squares && (V::kCount == kMaxLanes || i % kMaxLanes == 0))
        squares.Add(strip.gradient + i, kMaxLanes);
    }
    V g = V::Load(strip.gradient + i);
    V w = V::Load(strip.weight + i);
    State<V, kSlots> s = {};
#pragma GCC unroll 3
    for (int k = 0; k < kMaxSlots; ++k) {
      if (!s.has(k)) continue;
      if constexpr (kIsQuantized) {
        if (!(Rule::kRowSlots >> k & 1)) {
          s[k] = ToComputeType(static_cast<int16_t*>(strip.slots[k]) + i);
          continue;
        }
      }
      s[k] = V::Load(static_cast<T*>(strip.slots[k]) + i);
    }
    preprocessor(g, w);
    if constexpr (kIsNormPass) {
      rule.ComputeDirection(g, s).Store(strip.direction + i);
    } else {
      rule(g, w, s);
#pragma GCC unroll 3
      for (int k = 0; k < kMaxSlots; ++k) {
        if (!s.has(k) || Rule::kIsFactored || Rule::kRowSlots >> k & 1) continue;
        if constexpr (kIsQuantized) {
          rounders[k].Store(s[k], strip.dropped_bits, static_cast<int16_t*>(strip.slots[k]) + i);
        } else {
          s[k].Store(static_cast<T*>(strip.slots[k]) + i);
        }
      }
    }
    w.Store(strip.new_weight + i);
  }
  if (strip.squares) *strip.squares = squares;
}

// Updates the row slots of `count` rows, and replaces each mean square in `values` with the factor
// of its row. `values` is padded to whole vectors.
template <class T, class Rule, int kRowSlots>
void UpdateRowSlots(const void* erased_rule, const Entry& entry, int64_t first_row, int64_t count,
                    T* values) {
  using V = Lanes<T>;
  const typename V::Tag tag;
  const Rule& rule = *static_cast<const Rule*>(erased_rule);
  for (int64_t i = 0; i < count; i += V::kCount) {
    const auto get_address = [&](int k) { return static_cast<T*>(entry.slots[k]) + first_row + i; };
    State<V, kRowSlots> row = {};
#pragma GCC unroll 3
    for (int k = 0; k < kMaxSlots; ++k) {
      if (row.has(k)) row[k] = V(hn::LoadN(tag, get_address(k), count - i));
    }
    rule.UpdateRow(
        V(hn::IfThenElseZero(hn::FirstN(tag, Min(count - i, V::kCount)), V::Load(values + i).raw)),
        row);
#pragma GCC unroll 3
    for (int k = 0; k < kMaxSlots; ++k) {
      if (row.has(k)) hn::StoreN(row[k].raw, tag, get_address(k), count - i);
    }
    rule.GetRowFactor(row).Store(values + i);
  }
}

// A type-erased rule, so that the calling code is compiled once for all rules.
template <class T>
class AnyRule {
 public:
  // An entry with no gradient has no slots, so its AnyRule must not be called.
  AnyRule(int index, const RuleInputs& inputs, int slots, bool is_norm_pass, bool is_quantized) {
    int i = 0;
#define KO_CONSTRUCT_IF_SELECTED(Rule, file)                                  \
  if (index == i++)                                                           \
    Construct<Rule<T>, GetRequiredSlots<Rule<T>>(), Rule<T>::kOptionalSlots>( \
        inputs, slots, is_norm_pass, is_quantized);
    KO_RULES(KO_CONSTRUCT_IF_SELECTED)
#undef KO_CONSTRUCT_IF_SELECTED
  }

  KO_INLINE void operator()(const GradientPreprocessor<T>& preprocessor,
                            const StripOperands<T>& operands) const {
    run_(storage_, preprocessor, operands);
  }

  // Calls UpdateRowSlots. `entry` must have row slots.
  KO_INLINE void UpdateRows(const Entry& entry, int64_t first_row, int64_t count, T* values) const {
    update_rows_(storage_, entry, first_row, count, values);
  }

 private:
  // Finds the subset of the optional slots that matches `slots`, and selects its loop.
  template <class Rule, int kRequired, int kOptional, int kChosen = kOptional>
  void Construct(const RuleInputs& inputs, int slots, bool is_norm_pass, bool is_quantized) {
    constexpr int kSlots = kRequired | kChosen;
    if (slots == kSlots) {
      static_assert(sizeof(Rule) <= sizeof(storage_));
      new (storage_) Rule(inputs);
      constexpr bool kCanQuantize =
          sizeof(T) == 4 && (kSlots & ~Rule::kRowSlots) != 0 && !Rule::kIsFactored;
      // An optional row slot affects only the factor, so it needs no loop of its own.
      constexpr int kLoopSlots = kSlots & ~(kOptional & Rule::kRowSlots);
      if constexpr (Rule::kRowSlots != 0)
        update_rows_ = UpdateRowSlots<T, Rule, kSlots & Rule::kRowSlots>;
      run_ = is_quantized ? SelectLoop<Rule, kLoopSlots, kCanQuantize>(is_norm_pass)
                          : SelectLoop<Rule, kLoopSlots, false>(is_norm_pass);
    } else if constexpr (kChosen != 0) {
      Construct<Rule, kRequired, kOptional, (kChosen - 1) & kOptional>(inputs, slots, is_norm_pass,
                                                                       is_quantized);
    }
  }

  template <class Rule, int kSlots, bool kIsQuantized>
  static auto SelectLoop(bool is_norm_pass) {
    return is_norm_pass ? RunRule<T, Rule, kSlots, Rule::kHasTrustRatio, kIsQuantized>
                        : RunRule<T, Rule, kSlots, false, kIsQuantized>;
  }

  alignas(double) char storage_[128];
  void (*run_)(const void*, const GradientPreprocessor<T>&, const StripOperands<T>&) = nullptr;
  void (*update_rows_)(const void*, const Entry&, int64_t, int64_t, T*) = nullptr;
};

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_STEP_RULE_INL_H_
