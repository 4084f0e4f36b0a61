// A fast path for Adam on a dense bfloat16 weight without a float32 master, with int8 state. That
// step is bound by arithmetic, not memory, so this loop converts in registers where the general one
// makes float32 copies. Their results are bitwise equal, other than the payload of a NaN.
#if defined(KERAS_OPT_CPU_STEP_BFLOAT16_ADAM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KERAS_OPT_CPU_STEP_BFLOAT16_ADAM_INL_H_
#undef KERAS_OPT_CPU_STEP_BFLOAT16_ADAM_INL_H_
#else
#define KERAS_OPT_CPU_STEP_BFLOAT16_ADAM_INL_H_
#endif

#include <array>
#include <cmath>
#include <string_view>

#include "core/rules/table.h"
#include "core/step/chunks.h"
#include "cpu/step/rule-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {

// A pair in this file holds the even and the odd elements of one vector of 16-bit lanes, because
// that order takes no shuffle.
KO_INLINE Pair<int32_t> SplitEvenOdd(Shorts x) {
  const Ints both(hn::BitCast(Ints::Tag(), x.raw));
  return {ShiftLeft<16>(both), both & -0x10000};
}

// The inverse of SplitEvenOdd. It ignores the low 16 bits of each lane.
KO_INLINE Shorts MergeEvenOdd(Pair<int32_t> x) {
  const Shorts::Tag tag;
  return Shorts(
      hn::OddEven(hn::BitCast(tag, x.high.raw), hn::BitCast(tag, ShiftRight<16>(x.low).raw)));
}

// The noise of each element of a block for a seed of zero, in the order of SplitEvenOdd.
alignas(64) inline constexpr auto kEvenOddNoise = [] {
  std::array<int32_t, kBlockSize> noise = {};
  for (uint32_t i = 0; i < kBlockSize; ++i) {
    const uint32_t lane = i % Shorts::kCount;
    noise[i - lane + lane % 2 * Ints::kCount + lane / 2] = static_cast<int32_t>(i * kNoiseStride);
  }
  return noise;
}();

// As RoundStochastically, for the elements at `index` of a block. The noise must not carry out of
// the payload of a NaN.
template <int kDroppedBits>
KO_INLINE Pair<int32_t> AddNoise(Pair<float> x, Ints seed, int64_t index) {
  const Pair<int32_t> noise = Pair<int32_t>::Load(kEvenOddNoise.data() + index) + Pair(seed, seed);
  return ToBits(x) +
         Pair(GetTopBits(noise.low, kDroppedBits), GetTopBits(noise.high, kDroppedBits));
}

// Gives each bfloat16 NaN the lowest payload.
KO_INLINE Shorts ClearNanPayloads(Shorts x) {
  const hn::RebindToUnsigned<Shorts::Tag> tag;
  const auto bits = hn::BitCast(tag, IntMin(x, Shorts(0x7f81)).raw);
  return Shorts(hn::BitCast(Shorts::Tag(), hn::Min(bits, hn::Set(tag, 0xff81))));
}

class BFloat16Adam {
 public:
  KO_INLINE BFloat16Adam(const Step& step, const Entry& entry, int64_t index)
      : entry_(entry),
        rule_(MakeRuleInputs(step, entry, 1)),
        preprocessor_(step, entry, index),
        noise_key_(MakeNoiseKey(step.scalars[kStepCount], entry.position)) {}

  static bool SupportsLayout(const Step& step, const Entry& entry) {
    const int32_t flags =
        entry.flags & ~(kResetsAccumulator | kHasCorrection | kRoundWeightStochastically);
    return entry.rounds_weight() && flags == (kHasGradient | kRoundStochastically) &&
           entry.dtype == DType::kBFloat16 && entry.gradient_dtype == DType::kBFloat16 &&
           entry.slot_dtype == DType::kInt8 && entry.slot_mask() == kSlots &&
           kRules[step.rule].name == std::string_view("Adam");
  }

  // With coupled decay or a scalar that is NaN, a slot could receive a NaN of any payload.
  KO_INLINE bool SupportsScalars() const {
    const GradientPreprocessor<float>& p = preprocessor_;
    return !p.is_idle && !p.is_frozen && !p.has_coupled_decay && p.decay_count <= 1 &&
           !std::isnan(p.gradient_scale + p.clip_factor + p.weight_decay + rule_.alpha +
                       rule_.epsilon + rule_.moments.one_minus_beta_1 +
                       rule_.moments.one_minus_beta_2);
  }

  // `strip` consists of whole blocks.
  template <bool kHasCorrection>
  KO_INLINE void UpdateStrip(Strip strip) const {
    QuantizedStrip momentum, velocity;
    momentum.Load(entry_, 0, true, strip);
    velocity.Load(entry_, 1, false, strip);
    for (int64_t i = 0; i < strip.size; i += kBlockSize) {
      UpdateBlock<kHasCorrection>(strip.offset + i, momentum.bits() + i, velocity.bits() + i);
    }
    momentum.Store(entry_, 0, true, strip);
    velocity.Store(entry_, 1, false, strip);
  }

 private:
  static constexpr int kSlots = GetRequiredSlots<Adam<float>>();
  using Codec = HalfCodec<false>;
  using V = Pair<float>;

  template <bool kHasCorrection>
  KO_INLINE void UpdateBlock(int64_t offset, int16_t* momentum, int16_t* velocity) const {
    // Local copies let the compiler assume that no store aliases them, and remove two branches.
    const Adam<float> rule = rule_;
    GradientPreprocessor<float> preprocessor = preprocessor_;
    preprocessor.has_coupled_decay = false;
    preprocessor.decay_count = preprocessor.decay_count > 0;
    const int16_t* gradient = static_cast<const int16_t*>(entry_.gradient) + offset;
    int16_t* weight = static_cast<int16_t*>(entry_.weight) + offset;
    int8_t* corrections = kHasCorrection ? static_cast<int8_t*>(entry_.master) + offset : nullptr;
    const int8_t* codes[] = {static_cast<int8_t*>(entry_.slots[0]) + offset,
                             static_cast<int8_t*>(entry_.slots[1]) + offset};
    const Ints momentum_seed(MakeNoiseSeed(noise_key_, offset, 0));
    const Ints velocity_seed(MakeNoiseSeed(noise_key_, offset, 1));
    const Ints weight_seed(MakeWeightNoiseSeed(noise_key_) +
                           static_cast<uint32_t>(offset) * kNoiseStride);
    const hn::Rebind<int8_t, Shorts::Tag> byte_tag;
    for (int64_t i = 0; i < kBlockSize; i += Shorts::kCount) {
      __builtin_prefetch(gradient + i + kStripSize);
      __builtin_prefetch(weight + i + kStripSize);
      __builtin_prefetch(codes[0] + i + kStripSize);
      __builtin_prefetch(codes[1] + i + kStripSize);
      V g = FromBits(SplitEvenOdd(ClearNanPayloads(Shorts::Load(gradient + i))));
      V w = FromBits(SplitEvenOdd(Shorts::Load(weight + i)));
      if constexpr (kHasCorrection) {
        __builtin_prefetch(corrections + i + kStripSize);
        const Shorts promoted(hn::PromoteTo(Shorts::Tag(), hn::LoadU(byte_tag, corrections + i)));
        const Pair<int32_t> units = ShiftRight<16>(SplitEvenOdd(promoted));
        w = {Codec::ApplyCorrection(w.low, units.low), Codec::ApplyCorrection(w.high, units.high)};
      }
      State<V, kSlots> state = {{FromBits(SplitEvenOdd(Shorts::Load(momentum + i))),
                                 FromBits(SplitEvenOdd(Shorts::Load(velocity + i)))}};
      preprocessor(g, w);
      rule(g, w, state);
      MergeEvenOdd(AddNoise<kInt8DroppedBits>(state[0], momentum_seed, i)).Store(momentum + i);
      MergeEvenOdd(AddNoise<kInt8DroppedBits>(state[1], velocity_seed, i)).Store(velocity + i);
      if constexpr (kHasCorrection) {
        // The correction is the byte below the stored bits, which round to nearest.
        const Pair<int32_t> bits = AddNoise<Codec::kCorrectionShift>(w, weight_seed, i);
        const Shorts correction = ShiftRight<8>(MergeEvenOdd(ShiftLeft<16>(bits)));
        hn::StoreU(hn::DemoteTo(byte_tag, correction.raw), byte_tag, corrections + i);
        MergeEvenOdd(bits + (1 << (Codec::kDroppedBits - 1))).Store(weight + i);
      } else {
        MergeEvenOdd(AddNoise<Codec::kDroppedBits>(w, weight_seed, i)).Store(weight + i);
      }
    }
  }

  const Entry& entry_;
  const Adam<float> rule_;
  const GradientPreprocessor<float> preprocessor_;
  const uint64_t noise_key_;
};

// Updates the whole blocks of `chunk` if this path applies, and adds the squares of their gradient
// to `gradient_squares` if the step has `norms`. Returns the first block that it did not update.
HWY_NOINLINE int64_t TryUpdateBFloat16Adam(const Step& step, const Entry& entry, Chunk chunk,
                                           SumOfSquares& gradient_squares) {
  if (step.scalars[kAction] != double{kUpdate} || !BFloat16Adam::SupportsLayout(step, entry))
    return chunk.first_block;
  const BFloat16Adam adam(step, entry, chunk.entry);
  if (!adam.SupportsScalars()) return chunk.first_block;
  const int64_t begin = chunk.first_block * kBlockSize;
  const int64_t end = Min(chunk.end_block, entry.size / kBlockSize) * kBlockSize;
  for (int64_t offset = begin; offset < end; offset += kStripSize) {
    const Strip strip = {offset, Min(kStripSize, end - offset), offset / kBlockSize};
    entry.has(kHasCorrection) ? adam.UpdateStrip<true>(strip) : adam.UpdateStrip<false>(strip);
  }
  if (step.norms) {
    gradient_squares.medium += SumSquaresUnpadded(
        static_cast<const hwy::bfloat16_t*>(entry.gradient) + begin, end - begin);
  }
  return end / kBlockSize;
}

}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // KERAS_OPT_CPU_STEP_BFLOAT16_ADAM_INL_H_
