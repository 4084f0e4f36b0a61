// The vector type with which the CPU instantiates the .inc files of core/: one Highway vector with
// arithmetic operators. No operation fuses a multiply with an add, so all SIMD targets give bitwise
// identical results.
#if defined(KERAS_OPT_CPU_SIMD_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_SIMD_LANES_INL_H_
#undef KERAS_OPT_CPU_SIMD_LANES_INL_H_
#else
#define KERAS_OPT_CPU_SIMD_LANES_INL_H_
#endif

#include <type_traits>

#include "core/types.h"
#include "hwy/highway.h"

#define KO_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// A multiple of the number of float lanes on every target.
inline constexpr int64_t kMaxLanes = 16;

template <class T>
struct Lanes {
  using Scalar = T;
  using Tag = hn::CappedTag<T, 64 / sizeof(T)>;
  using Raw = hn::Vec<Tag>;
  static constexpr int64_t kCount = hn::MaxLanes(Tag());

  KO_INLINE Lanes() : raw(hn::Zero(Tag())) {}
  KO_INLINE Lanes(T value) : raw(hn::Set(Tag(), value)) {}
  KO_INLINE explicit Lanes(Raw vector) : raw(vector) {}

  KO_INLINE static Lanes Load(const T* from) { return Lanes(hn::LoadU(Tag(), from)); }
  KO_INLINE void Store(T* to) const { hn::StoreU(raw, Tag(), to); }

  Raw raw;
};

template <class T>
using MaskOf = hn::Mask<typename Lanes<T>::Tag>;

// These are free templates because GCC compiles friends defined in a class for the wrong target.
#define KO_BINARY(name, result, expression)       \
  template <class T>                              \
  KO_INLINE result name(Lanes<T> a, Lanes<T> b) { \
    return result(expression);                    \
  }                                               \
  KO_WITH_SCALARS(name, result, Lanes)

#define KO_WITH_SCALARS(name, result, Number)                        \
  template <class T>                                                 \
  KO_INLINE result name(Number<T> a, typename Number<T>::Scalar b) { \
    return name(a, Number<T>(b));                                    \
  }                                                                  \
  template <class T>                                                 \
  KO_INLINE result name(typename Number<T>::Scalar a, Number<T> b) { \
    return name(Number<T>(a), b);                                    \
  }

KO_BINARY(operator+, Lanes<T>, hn::Add(a.raw, b.raw))
KO_BINARY(operator-, Lanes<T>, hn::Sub(a.raw, b.raw))
KO_BINARY(operator*, Lanes<T>, hn::Mul(a.raw, b.raw))
KO_BINARY(operator/, Lanes<T>, hn::Div(a.raw, b.raw))
KO_BINARY(operator&, Lanes<T>, hn::And(a.raw, b.raw))
KO_BINARY(operator|, Lanes<T>, hn::Or(a.raw, b.raw))
KO_BINARY(operator<, MaskOf<T>, hn::Lt(a.raw, b.raw))
KO_BINARY(operator>, MaskOf<T>, hn::Gt(a.raw, b.raw))
KO_BINARY(operator==, MaskOf<T>, hn::Eq(a.raw, b.raw))
// These are for integers only, because SIMD targets differ in their handling of NaN.
KO_BINARY(IntMin, Lanes<T>, hn::Min(a.raw, b.raw))
KO_BINARY(IntMax, Lanes<T>, hn::Max(a.raw, b.raw))
#undef KO_BINARY

template <class T>
KO_INLINE Lanes<T> Select(MaskOf<T> mask, Lanes<T> if_true, Lanes<T> if_false) {
  return Lanes<T>(hn::IfThenElse(mask, if_true.raw, if_false.raw));
}

template <class T>
KO_INLINE Lanes<T> Sqrt(Lanes<T> x) {
  return Lanes<T>(hn::Sqrt(x.raw));
}

template <class T>
KO_INLINE Lanes<T> Abs(Lanes<T> x) {
  return Lanes<T>(hn::Abs(x.raw));
}

template <int kBits, class T>
KO_INLINE Lanes<T> ShiftLeft(Lanes<T> x) {
  return Lanes<T>(hn::ShiftLeft<kBits>(x.raw));
}

// The shift is arithmetic for signed lanes.
template <int kBits, class T>
KO_INLINE Lanes<T> ShiftRight(Lanes<T> x) {
  return Lanes<T>(hn::ShiftRight<kBits>(x.raw));
}

// Returns the highest `count` bits as a non-negative integer.
KO_INLINE Lanes<int32_t> GetTopBits(Lanes<int32_t> x, int count) {
  const Lanes<int32_t>::Tag tag;
  const auto bits = hn::BitCast(hn::RebindToUnsigned<decltype(tag)>(), x.raw);
  return Lanes<int32_t>(hn::BitCast(tag, hn::ShiftRightSame(bits, 32 - count)));
}

// These reinterpret a float as a signed integer of the same width, and the reverse.
template <class T>
KO_INLINE Lanes<hwy::MakeSigned<T>> ToBits(Lanes<T> x) {
  using Result = Lanes<hwy::MakeSigned<T>>;
  return Result(hn::BitCast(typename Result::Tag(), x.raw));
}

template <class T>
KO_INLINE Lanes<hwy::MakeFloat<T>> FromBits(Lanes<T> x) {
  using Result = Lanes<hwy::MakeFloat<T>>;
  return Result(hn::BitCast(typename Result::Tag(), x.raw));
}

// Conversions between float lanes and `Half`, which is hwy::float16_t or hwy::bfloat16_t.
template <class Half>
using HalfTag = hn::Rebind<Half, Lanes<float>::Tag>;

template <class Half>
KO_INLINE Lanes<float> PromoteHalf(hn::Vec<HalfTag<Half>> halves) {
  const Lanes<float>::Tag tag;
  const auto x = hn::PromoteTo(tag, halves);
  if constexpr (HWY_TARGET == HWY_SSE2 && hwy::IsSame<Half, hwy::float16_t>()) {
    // Without F16C, Highway converts an infinity or a NaN to a finite value of at least 2^16.
    const auto is_nonfinite = hn::Ge(hn::Abs(x), hn::Set(tag, 0x1p16f));
    return Lanes<float>(hn::Or(x, hn::IfThenElseZero(is_nonfinite, hn::Inf(tag))));
  }
  return Lanes<float>(x);
}

template <class Half>
KO_INLINE Lanes<float> LoadHalf(const Half* from) {
  return PromoteHalf<Half>(hn::LoadU(HalfTag<Half>(), from));
}

template <class Half>
KO_INLINE void StoreHalf(Lanes<float> x, Half* to) {
  hn::StoreU(hn::DemoteTo(HalfTag<Half>(), x.raw), HalfTag<Half>(), to);
}

template <class Half>
KO_INLINE Lanes<float> RoundTo(Lanes<float> x) {
  return PromoteHalf<Half>(hn::DemoteTo(HalfTag<Half>(), x.raw));
}

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_SIMD_LANES_INL_H_
