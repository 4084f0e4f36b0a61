// Quantized float32 state, in the formats of docs/saving-memory.md. An int8 code is a shortened
// bfloat16, so state is rounded once, to bfloat16 bits, and the codec works on 16-bit lanes. The
// type H holds those bits, either as 16-bit or as sign-extended integers.

// The number of float32 mantissa bits that each format drops.
constexpr int kBFloat16DroppedBits = 16, kInt8DroppedBits = 20;

// Rounds `x` without bias, provided that the top bits of `noise` are uniform. V holds floats and I
// holds int32. The lowest `dropped_bits` bits of the result are unspecified.
template <class V, class I>
KO_INLINE I RoundStochastically(V x, I noise, int dropped_bits) {
  return ToBits(Select(x == x, FromBits(ToBits(x) + GetTopBits(noise, dropped_bits)), x));
}

template <class H>
KO_INLINE H GetMagnitudeBits(H x) {
  return x & 0x7fff;
}

// An int8 code has three mantissa bits and an exponent relative to the largest in its block. The
// exponent has five bits if the slot is unsigned, or four bits and a sign. Code 0 decodes to zero.
constexpr int kCodeShift = kInt8DroppedBits - kBFloat16DroppedBits;
// Marks a block that contained an infinity or a NaN. Every element of it decodes to NaN.
constexpr int32_t kNotFiniteExponent = 255;
constexpr int16_t kNanBits = 0x7fc0;

// The result is at least 32, so that the lowest code decodes to a normal float.
KO_INLINE int32_t ComputeBlockExponent(int32_t largest_magnitude_bits) {
  const int32_t exponent = largest_magnitude_bits >> 7;
  return exponent < 32 ? 32 : exponent;
}

template <bool kSigned>
KO_INLINE int16_t GetCodeOffset(int32_t exponent) {
  return (exponent - (kSigned ? 15 : 31)) * (1 << 7);
}

// Only the low byte of the result is significant.
template <bool kSigned, class H>
KO_INLINE H Encode(H x, int32_t exponent) {
  const H magnitude = ShiftRight<kCodeShift>(GetMagnitudeBits(x));
  const H code = magnitude - (GetCodeOffset<kSigned>(exponent) >> kCodeShift);
  if (kSigned) return IntMax(code, H(0)) | (ShiftRight<8>(x) & 0x80);
  // The step is divided by the second moment, so a nonzero one must not round to zero.
  return IntMax(code, IntMin(magnitude, H(1)));
}

// `code` is sign-extended.
template <bool kSigned, class H>
KO_INLINE H Decode(H code, int32_t exponent) {
  const H magnitude = code & (kSigned ? 0x7f : 0xff);
  H bits = ShiftLeft<kCodeShift>(magnitude) + GetCodeOffset<kSigned>(exponent);
  if (kSigned) bits = bits | (code & -0x8000);
  return Select(magnitude == 0, H(0), bits);
}

// Half-precision weights without a float32 master. A correction is a signed byte that moves the
// magnitude of the stored weight by 1/256 of its spacing for each unit. Rounding to nearest, with
// ties away from zero, maps every corrected value back to the stored weight. So a correction that
// an external assignment has made stale never changes the assigned value.
template <bool kIsFloat16>
struct HalfCodec {
  static constexpr int kDroppedBits = kIsFloat16 ? 13 : kBFloat16DroppedBits;
  static constexpr int kCorrectionShift = kDroppedBits - 8;
  static constexpr int32_t kSignMask = -0x7fffffff - 1;
  static constexpr float kMinFloat16Normal = 0x1p-14f;
  // The value of `ToOrdinal(0)`.
  static constexpr int32_t kZeroOrdinal = kIsFloat16 ? (127 - 14) << 23 : 0;

  // Returns a sign bit and a magnitude in which consecutive half-precision values are
  // `1 << kDroppedBits` apart. The subnormals of float16 move to a binade of their own.
  template <class V>
  static KO_INLINE auto ToOrdinal(V x) {
    if constexpr (kIsFloat16) {
      return ToBits(Abs(x) + Max(Abs(x), V(kMinFloat16Normal))) | (ToBits(x) & kSignMask);
    } else {
      return ToBits(x);
    }
  }

  template <class I>
  static KO_INLINE auto FromOrdinal(I ordinal) {
    if constexpr (kIsFloat16) {
      const auto y = Abs(FromBits(ordinal));
      return FromBits(IntMin(ToBits(y - kMinFloat16Normal), ToBits(y * 0.5f)) |
                      (ordinal & kSignMask));
    } else {
      return FromBits(ordinal);
    }
  }

  // `correction` is sign-extended. It is ignored if it would cross zero or `stored` is not finite.
  template <class V, class I>
  static KO_INLINE V ApplyCorrection(V stored, I correction) {
    const auto is_finite = Abs(stored) < FromBits(I(0x7f800000));
    const I ordinal = ToOrdinal(Select(is_finite, stored, V(0.f)));
    const I magnitude = (ordinal & ~kSignMask) + ShiftLeft<kCorrectionShift>(correction);
    return Select(is_finite,
                  FromOrdinal(IntMax(magnitude, I(kZeroOrdinal)) | (ordinal & kSignMask)), stored);
  }

  // Rounds `x` without bias to 24 bits if `kHasCorrection`, or else to 16. Returns the value to
  // store, which is exact in half precision unless it overflows. Only the low byte of `correction`
  // is significant.
  template <bool kHasCorrection, class V, class I>
  static KO_INLINE V Round(V x, I noise, I& correction) {
    I ordinal = ToOrdinal(x) + GetTopBits(noise, kHasCorrection ? kCorrectionShift : kDroppedBits);
    if constexpr (kHasCorrection) {
      correction = ShiftRight<kCorrectionShift>(ordinal);
      ordinal = ordinal + (1 << (kDroppedBits - 1));
    }
    return Select(x == x, FromOrdinal(ordinal & -(1 << kDroppedBits)), x);
  }
};
