// Loads, stores and sums blocks, which are short ranges of an array padded to whole vectors of
// float or double. These functions handle all conversions and partial vectors, so a loop over a
// block is compiled once for each compute type and needs no remainder loop.
#if defined(KERAS_OPT_CPU_SIMD_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_SIMD_BLOCK_INL_H_
#undef KERAS_OPT_CPU_SIMD_BLOCK_INL_H_
#else
#define KERAS_OPT_CPU_SIMD_BLOCK_INL_H_
#endif

#include <cstring>

#include "core/sum_of_squares.h"
#include "cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

template <class T>
inline constexpr DType kDTypeOf = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

KO_INLINE int64_t PadToLanes(int64_t n) { return (n + kMaxLanes - 1) & -kMaxLanes; }

// Calls `visit(pointer, i)` for each vector of T in `from[0, n)`. The tail is padded with zeros.
template <class T = float, class Stored, class Visit>
KO_INLINE void ReadVectors(const Stored* from, int64_t n, Visit visit) {
  constexpr int64_t kStep = Lanes<T>::kCount, kPaddingUnit = 64 / sizeof(T);
  const int64_t body = n & -kPaddingUnit;
#pragma GCC unroll 4
  for (int64_t i = 0; i < body; i += kStep) visit(from + i, i);
  if (body == n) return;
  Stored tail[kPaddingUnit] = {};
  std::memcpy(static_cast<void*>(tail), from + body, (n - body) * sizeof(Stored));
  for (int64_t i = 0; i < kPaddingUnit; i += kStep) visit(tail + i, body + i);
}

// Calls `visit(pointer, i)` to write each vector of `to[0, n)`. Stores past `to[n - 1]` are
// discarded.
template <class T = float, class Stored, class Visit>
KO_INLINE void WriteVectors(Stored* to, int64_t n, Visit visit) {
  constexpr int64_t kStep = Lanes<T>::kCount, kPaddingUnit = 64 / sizeof(T);
  const int64_t body = n & -kPaddingUnit;
#pragma GCC unroll 4
  for (int64_t i = 0; i < body; i += kStep) visit(to + i, i);
  if (body == n) return;
  Stored tail[kPaddingUnit];
  for (int64_t i = 0; i < kPaddingUnit; i += kStep) visit(tail + i, body + i);
  std::memcpy(static_cast<void*>(to + body), tail, (n - body) * sizeof(Stored));
}

// Calls `f` with `data` as a pointer to its half-precision type.
template <class F>
KO_INLINE void WithHalf(const void* data, DType dtype, F f) {
  if (dtype == DType::kFloat16) {
    f(static_cast<hwy::float16_t*>(const_cast<void*>(data)));
  } else {
    f(static_cast<hwy::bfloat16_t*>(const_cast<void*>(data)));
  }
}

// Returns `n` values of `dtype`, whose compute type is T, as PadToLanes(n) zero-padded values of T.
// The result is `data` if no conversion or padding is required, and `scratch` otherwise.
template <class T>
KO_INLINE T* LoadBlock(const void* data, DType dtype, int64_t n, T* scratch) {
  if constexpr (sizeof(T) == 4) {
    if (IsHalf(dtype)) {
      WithHalf(data, dtype, [&](const auto* halves) HWY_ATTR {
        ReadVectors(halves, n, [&](const auto* address, int64_t i) HWY_ATTR {
          LoadHalf(address).Store(scratch + i);
        });
      });
      return scratch;
    }
  }
  if (n == PadToLanes(n)) return static_cast<T*>(const_cast<void*>(data));
  std::memset(scratch + PadToLanes(n) - kMaxLanes, 0, kMaxLanes * sizeof(T));
  std::memcpy(scratch, data, n * sizeof(T));
  return scratch;
}

// Writes `n` values of `block` to `data`, rounded to nearest. It does nothing if `block` is `data`.
template <class T>
KO_INLINE void StoreBlock(const T* block, int64_t n, DType dtype, void* data) {
  if constexpr (sizeof(T) == 4) {
    if (IsHalf(dtype)) {
      WithHalf(data, dtype, [&](auto* halves) HWY_ATTR {
        WriteVectors(halves, n, [&](auto* address, int64_t i) HWY_ATTR {
          StoreHalf(Lanes<float>::Load(block + i), address);
        });
      });
      return;
    }
  }
  if (block != data) std::memcpy(data, block, n * sizeof(T));
}

// Reduces kMaxLanes partial sums, in the same order for every vector width.
template <class T, int kSums>
KO_INLINE T ReduceLanes(Lanes<T> (&sums)[kSums]) {
#pragma GCC unroll 4
  for (int half = kSums / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
    for (int k = 0; k < half; ++k) sums[k] = sums[k] + sums[k + half];
  }
  T lanes[Lanes<T>::kCount];
  sums[0].Store(lanes);
#pragma GCC unroll 4
  for (int half = Lanes<T>::kCount / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int k = 0; k < half; ++k) lanes[k] += lanes[k + half];
  }
  return lanes[0];
}

// There are always kMaxLanes partial sums, so that the result is independent of the vector width.
using RunningSums = Lanes<double>[kMaxLanes / Lanes<double>::kCount];

// Adds (value * scale)^2 for a padded block. `scale` applies to doubles only.
template <class T>
KO_INLINE void Accumulate(const T* block, int64_t n, double scale, RunningSums& sums) {
  using Doubles = Lanes<double>;
#pragma GCC unroll 4
  for (int64_t i = 0; i < n; i += kMaxLanes) {
#pragma GCC unroll 8
    for (int k = 0; k < kMaxLanes / Doubles::kCount; ++k) {
      const T* address = block + i + k * Doubles::kCount;
      if constexpr (sizeof(T) == 4) {
        // The square of a float is exact in double, so a fused multiply-add gives the same result.
        const auto x =
            hn::PromoteTo(Doubles::Tag(), hn::LoadU(hn::Rebind<float, Doubles::Tag>(), address));
        sums[k].raw = hn::MulAdd(x, x, sums[k].raw);
      } else {
        const Doubles x = Doubles::Load(address) * scale;
        sums[k] = sums[k] + x * x;
      }
    }
  }
}

template <class T>
KO_INLINE double SumSquares(const T* block, int64_t n, double scale) {
  RunningSums sums;
  Accumulate(block, n, scale, sums);
  return ReduceLanes(sums);
}

// Returns the sum of the squares of `n` floats, which need no padding. It interleaves reads from
// four ranges, because a core fetches several streams from memory faster than one.
KO_INLINE double SumSquaresUnpadded(const float* values, int64_t n) {
  constexpr int kStreams = 4;
  const int64_t stream_length = n / kStreams & -kMaxLanes;
  RunningSums sums;
  for (int64_t i = 0; i < stream_length; i += kMaxLanes) {
#pragma GCC unroll 4
    for (int k = 0; k < kStreams; ++k)
      Accumulate(values + k * stream_length + i, kMaxLanes, 1, sums);
  }
  float scratch[kStreams * kMaxLanes];
  const int64_t tail_size = n - kStreams * stream_length;
  Accumulate(LoadBlock(values + kStreams * stream_length, DType::kFloat32, tail_size, scratch),
             tail_size, 1, sums);
  return ReduceLanes(sums);
}

// The same for bfloat16 values. Half of the sums take the even elements and half the odd ones,
// because that conversion takes no shuffle.
KO_INLINE double SumSquaresUnpadded(const hwy::bfloat16_t* values, int64_t n) {
  using Doubles = Lanes<double>;
  constexpr int kStreams = 4, kHalf = kMaxLanes / Doubles::kCount / 2;
  const hn::Rebind<int32_t, Doubles::Tag> tag;
  const hn::Repartition<hwy::bfloat16_t, decltype(tag)> half_tag;
  const int64_t stream_length = n / kStreams & -kMaxLanes;
  RunningSums sums;
  const auto add_square = [&](auto bits, Doubles& sum) KO_LAMBDA {
    const auto x =
        hn::PromoteTo(Doubles::Tag(), hn::BitCast(hn::RebindToFloat<decltype(tag)>(), bits));
    sum.raw = hn::MulAdd(x, x, sum.raw);
  };
  for (int64_t i = 0; i < stream_length; i += kMaxLanes) {
#pragma GCC unroll 16
    for (int k = 0; k < kStreams * kHalf; ++k) {
      const auto* address =
          values + k / kHalf * stream_length + i + k % kHalf * 2 * Doubles::kCount;
      const auto both = hn::BitCast(tag, hn::LoadU(half_tag, address));
      add_square(hn::ShiftLeft<16>(both), sums[k % kHalf]);
      add_square(hn::And(both, hn::Set(tag, -0x10000)), sums[kHalf + k % kHalf]);
    }
  }
  float scratch[kStreams * kMaxLanes];
  const int64_t tail_size = n - kStreams * stream_length;
  Accumulate(LoadBlock(values + kStreams * stream_length, DType::kBFloat16, tail_size, scratch),
             tail_size, 1, sums);
  return ReduceLanes(sums);
}

// Adds the squares of a block of `n` values and their zero padding.
template <class T>
KO_INLINE void AddSquares(const T* block, int64_t n, SumOfSquares& total) {
  if constexpr (sizeof(T) == 4) {
    total.medium += SumSquares(block, n, 1);
  } else {
    total.AddFloat64([&](double scale) HWY_ATTR { return SumSquares(block, n, scale); });
  }
}

// Accumulates squares over many blocks. The squares of floats cannot overflow a double, so their
// lanes are reduced only once, in GetTotal.
template <class T>
class SquareAccumulator {
 public:
  KO_INLINE SquareAccumulator() {}

  KO_INLINE void Add(const T* block, int64_t n) {
    if constexpr (sizeof(T) == 4) {
      Accumulate(block, n, 1, lanes_);
    } else {
      AddSquares(block, n, total_);
    }
  }

  KO_INLINE SumOfSquares GetTotal() {
    total_.medium += ReduceLanes(lanes_);
    return total_;
  }

 private:
  RunningSums lanes_;
  SumOfSquares total_;
};

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_SIMD_BLOCK_INL_H_
