// Loads and stores strips of weights that have a master, and strips of quantized state.
#if defined(KERAS_OPT_CPU_STEP_STORAGE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_STEP_STORAGE_INL_H_
#undef KERAS_OPT_CPU_STEP_STORAGE_INL_H_
#else
#define KERAS_OPT_CPU_STEP_STORAGE_INL_H_
#endif

#include <algorithm>

#include "core/step/step.h"
#include "cpu/simd/block-inl.h"
#include "cpu/simd/pair-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

// clang-format off
#include "core/math.inc"
#include "core/step/codec.inc"
#include "core/step/element.inc"
// clang-format on

using Floats = Lanes<float>;
using Ints = Lanes<int32_t>;
using Shorts = Lanes<int16_t>;

// A loop processes several blocks at a time, because its setup costs about as much as one block.
inline constexpr int64_t kStripSize = 4 * kBlockSize;

// A range of consecutive blocks within one line.
struct Strip {
  int64_t offset;
  int64_t size;
  int64_t index;  // The index of its first block in the array.
};

template <bool kIsFloat16>
HWY_NOINLINE void ApplyCorrections(const void* corrections, int64_t size, float* values) {
  ReadVectors(static_cast<const int8_t*>(corrections), size,
              [&](const int8_t* address, int64_t i) KO_LAMBDA {
                const Ints correction(hn::PromoteTo(
                    Ints::Tag(), hn::LoadU(hn::Rebind<int8_t, Ints::Tag>(), address)));
                HalfCodec<kIsFloat16>::ApplyCorrection(Floats::Load(values + i), correction)
                    .Store(values + i);
              });
}

// Rounds `values` stochastically to `stored`, and to `corrections` if `kHasCorrection`. `values`
// must have space for a whole strip.
template <bool kIsFloat16, bool kHasCorrection>
HWY_NOINLINE void StoreRoundedWeights(const float* values, int64_t offset, int64_t size,
                                      uint32_t seed, const int32_t* element_indices, void* stored,
                                      void* corrections) {
  constexpr int32_t kStride = static_cast<int32_t>(kNoiseStride);
  constexpr int32_t kVectorStride = static_cast<int32_t>(kNoiseStride * uint32_t{Ints::kCount});
  const auto get_noise = [&](Ints index)
                             KO_LAMBDA { return index * kStride + static_cast<int32_t>(seed); };
  Ints noise = get_noise(Ints(hn::Iota(Ints::Tag(), 0)) + static_cast<int32_t>(offset));
  const auto round = [&](int64_t i, Ints& correction) KO_LAMBDA {
    if (KO_UNLIKELY(element_indices != nullptr))
      noise = get_noise(Ints::Load(element_indices + offset + i));
    const Floats result = HalfCodec<kIsFloat16>::template Round<kHasCorrection>(
        Floats::Load(values + i), noise, correction);
    noise = noise + kVectorStride;
    return result;
  };
  const Shorts::Tag tag;
  [[maybe_unused]] alignas(64) uint8_t bytes[kStripSize];
  WriteVectors<int16_t>(
      static_cast<int16_t*>(stored), size, [&](int16_t* address, int64_t i) KO_LAMBDA {
        Ints low_correction, high_correction;
        const Floats low = round(i, low_correction),
                     high = round(i + Floats::kCount, high_correction);
        if constexpr (kIsFloat16) {
          StoreHalf(low, reinterpret_cast<hwy::float16_t*>(address));
          StoreHalf(high, reinterpret_cast<hwy::float16_t*>(address) + Floats::kCount);
        } else {
          Shorts(hn::ConcatOdd(tag, hn::BitCast(tag, high.raw), hn::BitCast(tag, low.raw)))
              .Store(address);
        }
        if constexpr (kHasCorrection) {
          const hn::RebindToUnsigned<Shorts::Tag> unsigned_tag;
          const hn::Rebind<uint8_t, Shorts::Tag> byte_tag;
          const auto both =
              hn::ConcatEven(unsigned_tag, hn::BitCast(unsigned_tag, high_correction.raw),
                             hn::BitCast(unsigned_tag, low_correction.raw));
          hn::StoreU(hn::TruncateTo(byte_tag, both), byte_tag, bytes + i);
        }
      });
  if constexpr (kHasCorrection) std::memcpy(corrections, bytes, size);
}

// One strip of a weight or of its moving average, in the compute type.
template <class T>
struct WeightStrip {
  // `data` and `master_data` are those of `entry`. `scratch` has kStripSize elements.
  KO_INLINE WeightStrip(const Entry& entry, void* data, void* master_data, Strip strip, T* scratch)
      : entry(entry),
        stored(GetAddress(data, entry.dtype, strip.offset)),
        master(master_data ? GetAddress(master_data, entry.master_dtype(), strip.offset) : nullptr),
        dtype(entry.dtype),
        offset(strip.offset),
        size(strip.size) {
    if constexpr (sizeof(T) == 4) {
      if (entry.has(kHasMaster)) {
        values = LoadBlock(master, DType::kFloat32, size, scratch);
        Reconcile(scratch);
        return;
      }
    }
    values = LoadBlock(stored, dtype, size, scratch);
    if constexpr (sizeof(T) == 4) {
      if (!entry.has(kHasCorrection)) return;
      (dtype == DType::kFloat16 ? ApplyCorrections<true> : ApplyCorrections<false>)(master, size,
                                                                                    values);
    }
  }

  // `noise_key` is a result of MakeNoiseKey.
  KO_INLINE void Store(uint64_t noise_key) const {
    if constexpr (sizeof(T) == 4) {
      if (entry.rounds_weight()) {
        const auto store =
            dtype == DType::kFloat16
                ? (master ? StoreRoundedWeights<true, true> : StoreRoundedWeights<true, false>)
                : (master ? StoreRoundedWeights<false, true> : StoreRoundedWeights<false, false>);
        return store(values, offset, size, MakeWeightNoiseSeed(noise_key), entry.element_indices,
                     stored, master);
      }
      if (master) StoreBlock(values, size, DType::kFloat32, master);
    }
    StoreBlock(values, size, dtype, stored);
  }

  KO_INLINE void Reconcile(float* scratch) {
    const float* from = values;
    WithHalf(stored, dtype, [&](auto* halves) HWY_ATTR {
      using Half = std::remove_pointer_t<decltype(halves)>;
      ReadVectors(halves, size, [&](const Half* address, int64_t i) HWY_ATTR {
        const Floats master_value = Floats::Load(from + i);
        ReconcileMasterWeight(LoadHalf(address), master_value, RoundTo<Half>(master_value))
            .Store(scratch + i);
      });
    });
    values = scratch;
  }

  const Entry& entry;
  T* values;
  void* stored;
  void* master;
  DType dtype;
  int64_t offset;
  int64_t size;
};

// The loops access quantized state as bfloat16 bits, in strips that are padded to whole vectors.
template <class V = Batch<float>>
KO_INLINE V ToComputeType(const int16_t* from) {
  if constexpr (V::kCount == Floats::kCount) {
    return LoadHalf(reinterpret_cast<const hwy::bfloat16_t*>(from));
  } else {
    return {ToComputeType<Floats>(from), ToComputeType<Floats>(from + Floats::kCount)};
  }
}

// Rounds one vector or pair at a time to bfloat16 bits. Element i uses the noise `seed + i *
// stride`.
class StochasticRounder {
 public:
  KO_INLINE StochasticRounder() {}
  KO_INLINE StochasticRounder(uint32_t seed, uint32_t stride)
      : noise_(Ints(hn::Iota(Ints::Tag(), 0)) * static_cast<int32_t>(stride) +
               static_cast<int32_t>(seed)),
        stride_(static_cast<int32_t>(stride * static_cast<uint32_t>(Ints::kCount))) {}

  KO_INLINE void Store(Floats x, int dropped_bits, int16_t* to) {
    const Shorts::Raw halves = RoundNext(x, dropped_bits);
    hn::StoreU(hn::LowerHalf(hn::ConcatOdd(Shorts::Tag(), halves, halves)), hn::Half<Shorts::Tag>(),
               to);
  }

  KO_INLINE void Store(Pair<float> x, int dropped_bits, int16_t* to) {
    const Shorts::Raw low = RoundNext(x.low, dropped_bits), high = RoundNext(x.high, dropped_bits);
    Shorts(hn::ConcatOdd(Shorts::Tag(), high, low)).Store(to);
  }

 private:
  // The odd lanes hold the result.
  KO_INLINE Shorts::Raw RoundNext(Floats x, int dropped_bits) {
    const Ints bits = RoundStochastically(x, noise_, dropped_bits);
    noise_ = noise_ + stride_;
    return hn::BitCast(Shorts::Tag(), bits.raw);
  }

  Ints noise_, stride_;
};

// Calls `visit(offset_in_strip, size, block_index)` for each block of a strip.
template <class Visit>
KO_INLINE void ForEachBlock(Strip strip, Visit visit) {
  int64_t i = 0;
  for (; (i + 1) * kBlockSize <= strip.size; ++i) visit(i * kBlockSize, kBlockSize, i);
  if (i * kBlockSize < strip.size) visit(i * kBlockSize, strip.size - i * kBlockSize, i);
}

// `state` holds `element_count` codes followed by the exponents.
template <bool kSigned>
void StoreInt8(int16_t* bits, Strip strip, int64_t element_count, void* state) {
  uint8_t* codes = static_cast<uint8_t*>(state) + strip.offset;
  uint8_t* exponents = static_cast<uint8_t*>(state) + element_count + strip.index;
  // Some rules leave arbitrary values in the padding.
  Shorts().Store(bits + strip.size);
  // All maxima are computed first, so that their latencies overlap.
  ForEachBlock(strip, [&](int64_t start, int64_t size, int64_t block) KO_LAMBDA {
    Shorts largest;
#pragma GCC unroll 8
    for (int64_t i = 0; i < size; i += Shorts::kCount) {
      largest = IntMax(largest, GetMagnitudeBits(Shorts::Load(bits + start + i)));
    }
    exponents[block] = ComputeBlockExponent(hn::ReduceMax(Shorts::Tag(), largest.raw));
  });
  const hn::RebindToUnsigned<Shorts::Tag> unsigned_tag;
  const hn::Rebind<uint8_t, Shorts::Tag> byte_tag;
  ForEachBlock(strip, [&](int64_t start, int64_t size, int64_t block) KO_LAMBDA {
    const int32_t exponent = exponents[block];
    WriteVectors<int16_t>(codes + start, size, [&](uint8_t* address, int64_t i) KO_LAMBDA {
      const Shorts code = Encode<kSigned>(Shorts::Load(bits + start + i), exponent);
      hn::StoreU(hn::TruncateTo(byte_tag, hn::BitCast(unsigned_tag, code.raw)), byte_tag, address);
    });
  });
}

template <bool kSigned>
void LoadInt8(const void* state, int64_t element_count, Strip strip, int16_t* bits) {
  const int8_t* codes = static_cast<const int8_t*>(state) + strip.offset;
  const uint8_t* exponents = static_cast<const uint8_t*>(state) + element_count + strip.index;
  const hn::Rebind<int8_t, Shorts::Tag> byte_tag;
  ForEachBlock(strip, [&](int64_t start, int64_t size, int64_t block) KO_LAMBDA {
    const int32_t exponent = exponents[block];
    ReadVectors<int16_t>(codes + start, size, [&](const int8_t* address, int64_t i) KO_LAMBDA {
      const Shorts code(hn::PromoteTo(Shorts::Tag(), hn::LoadU(byte_tag, address)));
      Decode<kSigned>(code, exponent).Store(bits + start + i);
    });
    if (exponent == kNotFiniteExponent) std::fill_n(bits + start, size, kNanBits);
  });
}

// One strip of one quantized slot.
class QuantizedStrip {
 public:
  KO_INLINE int16_t* Load(const Entry& entry, int slot, bool is_signed, Strip strip) {
    void* state = entry.slots[slot];
    if (entry.slot_dtype == DType::kInt8) {
      (is_signed ? LoadInt8<true> : LoadInt8<false>)(state, entry.size, strip, bits_);
      return bits_;
    }
    int16_t* stored = static_cast<int16_t*>(state) + strip.offset;
    if (strip.size == PadToLanes(strip.size)) return stored;
    std::copy_n(stored, strip.size, bits_);
    std::fill_n(bits_ + strip.size, kMaxLanes, 0);
    return bits_;
  }

  KO_INLINE void Store(const Entry& entry, int slot, bool is_signed, Strip strip) {
    void* state = entry.slots[slot];
    if (entry.slot_dtype == DType::kInt8) {
      (is_signed ? StoreInt8<true> : StoreInt8<false>)(bits_, strip, entry.size, state);
    } else if (strip.size != PadToLanes(strip.size)) {
      std::copy_n(bits_, strip.size, static_cast<int16_t*>(state) + strip.offset);
    }
  }

  KO_INLINE int16_t* bits() { return bits_; }

 private:
  alignas(64) int16_t bits_[kStripSize + 2 * kMaxLanes];
};

// Some rules leave arbitrary values in the padding, which must not affect a sum or a maximum.
template <class T>
KO_INLINE void ClearPadding(T* values, int64_t n) {
  if (n != PadToLanes(n)) std::fill(values + n, values + PadToLanes(n), T(0));
}

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_STEP_STORAGE_INL_H_
