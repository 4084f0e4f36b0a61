// One pass of a step over the entries that KO_SPECIALIZATION describes. A thread block processes
// one chunk, whose blocks are distributed round-robin over its warps. The order of operations
// matches cpu/step/step.cc.
#include "core/step/factors.h"
#include "cuda/runtime/tile.cuh"
#include "cuda/step/selected_rule.cuh"

namespace keras_opt::cuda {

constexpr Pass kPass = Pass(kSpecialization[kOperationField]);
constexpr int32_t kFlags = kSpecialization[kFlagsField];
constexpr TraversalMode kTraversal = TraversalMode(kSpecialization[kTraversalField]);
constexpr DType kGradientDType = DType(kSpecialization[kGradientDTypeField]);
constexpr DType kSlotDType = DType(kSpecialization[kSlotDTypeField]);
constexpr int32_t kSlots = kSpecialization[kSlotMaskField];
constexpr int32_t kDecayCount = kSpecialization[kDecayCountField];

KO_DEVICE constexpr bool HasFlag(Flag flag) { return (kFlags & flag) != 0; }

constexpr int32_t kUnsignedSlots = SelectedRule::kUnsignedSlots;
constexpr int32_t kRowSlots = SelectedRule::kRowSlots & kSlots;
constexpr bool kIsGathered = kTraversal == TraversalMode::kGatheredRows;
constexpr bool kOutputsDirection = SelectedRule::kOutputsDirection && HasFlag(kHasGradient);

struct Block {
  int64_t offset;
  int size;
  int64_t index;  // The index of the block in the array.
  // Used in a traversal by rows. It is negative if the gradient omits this row.
  int64_t gradient_offset;
  bool touched;  // Whether a lazy update applies to the block.
};

// Returns whether the accumulator of `row` is nonzero from an earlier call.
KO_DEVICE bool HasAccumulated(const Entry& entry, int64_t row) {
  bool any = false;
  for (int64_t i = GetLane(); i < entry.row_width; i += kLanes) {
    any |= LoadElement<kRealDType>(entry.accumulator, row * entry.row_width + i) != 0;
  }
  return WarpMax(any);
}

// Returns the row of a sparse gradient that belongs to `row` of the weight, or -1.
KO_DEVICE int64_t FindGradientRow(const Entry& entry, int64_t row) {
  const int64_t found = entry.FindRow(row);
  return found < entry.gradient_rows && entry.rows[found] == row ? found : -1;
}

// Divides the offset of each element of a block by `width`, with one 64-bit division for all.
class RowLocator {
 public:
  KO_DEVICE RowLocator(const Block& block, int64_t width)
      : first_row_(block.offset / width),
        head_size_(Min((first_row_ + 1) * width - block.offset, kBlockSize)),
        divisor_(Min(width, kBlockSize)) {}

  // Returns the row of element `i` of this lane.
  KO_DEVICE int64_t GetRow(int i) const {
    const uint32_t index = GetIndexInBlock(i);
    return first_row_ + (index < head_size_ ? 0 : 1 + (index - head_size_) / divisor_);
  }

 private:
  const int64_t first_row_;
  const uint32_t head_size_, divisor_;
};

// Returns the elements of the weight that belong to `block` of a sparse gradient.
template <bool kPacked>
KO_DEVICE Span<kPacked, true> GatherSpan(const Entry& entry, const Block& block) {
  const RowLocator locator(block, entry.row_width);
  Span<kPacked, true> span = {block.offset, block.size};
  KO_UNROLL for (int i = 0; i < kPerLane; i += kPacked ? kPack : 1) {
    const int64_t line = locator.GetRow(i), index = GetIndexInBlock(i);
    const int64_t row = index < block.size ? entry.rows[line] : kNoRow;
    span.gathered_offsets[i] =
        row == kNoRow ? -1 : block.offset + index + (row - line) * entry.row_width;
  }
  return span;
}

// ForEachBlock for short rows. Each block of the gradient covers several, so no lane is idle.
template <class Visit>
KO_DEVICE void ForEachGatheredBlock(const Entry& entry, Chunk chunk, bool aligned, Visit visit) {
  for (int64_t i = chunk.first_block + GetWarp(); i < chunk.end_block; i += kWarps) {
    const int64_t offset = i * kBlockSize;
    if (entry.rows[offset / entry.row_width] == kNoRow) return;
    const Block block = {offset, static_cast<int>(Min(kBlockSize, entry.grid.width - offset)), i,
                         offset, true};
    if (aligned && entry.row_width % kPack == 0) {
      visit(block, GatherSpan<true>(entry, block));
    } else {
      visit(block, GatherSpan<false>(entry, block));
    }
  }
}

// Calls `visit(block, span)` for each of this warp's blocks.
template <class Visit>
KO_DEVICE void ForEachBlock(const Entry& entry, Chunk chunk, Visit visit) {
  const bool aligned =
      AreAligned(entry.gradient, entry.weight, entry.master, entry.slots[0], entry.slots[1],
                 entry.slots[2], entry.accumulator, entry.average, entry.average_master,
                 kOutputsDirection ? entry.direction : nullptr);
  if constexpr (kIsGathered) return ForEachGatheredBlock(entry, chunk, aligned, visit);
  const int64_t width = entry.grid.width, per_line = entry.grid.blocks_per_line();
  // One warp must read a whole row of the accumulator before it resets any element.
  constexpr bool kWholeRows = HasFlag(kLazy) && HasFlag(kHasAccumulator);
  const int64_t blocks_per_iteration = kWholeRows ? per_line : 1;
  for (int64_t first = chunk.first_block + GetWarp() * blocks_per_iteration;
       first < chunk.end_block; first += kWarps * blocks_per_iteration) {
    const int64_t line = kTraversal == TraversalMode::kFlat ? 0 : first / per_line;
    int64_t row = line, gradient_row = line;
    if constexpr (kTraversal == TraversalMode::kGradientRows) {
      row = entry.rows[line];
      if (row == kNoRow) return;
    } else if constexpr (kTraversal == TraversalMode::kAllRows && HasFlag(kSparse)) {
      gradient_row = FindGradientRow(entry, row);
    }
    const bool touched =
        !HasFlag(kLazy) || gradient_row >= 0 || (kWholeRows && HasAccumulated(entry, row));
    for (int64_t i = 0; i < blocks_per_iteration; ++i) {
      const int64_t column = first - line * per_line + i, start = column * kBlockSize;
      const Block block = {row * width + start, static_cast<int>(Min(kBlockSize, width - start)),
                           row * per_line + column, gradient_row * width + start, touched};
      WithSpan(block.offset, block.size, aligned, [&](auto span) { visit(block, span); });
    }
  }
}

// Loads a block of a sparse gradient, with zeros for the rows that it omits.
KO_DEVICE Tile<Real> LoadSparseGradient(const Entry& entry, const Block& block) {
  Tile<Real> g = {};
  const int64_t width = entry.row_width;
  int64_t offset = block.gradient_offset;
  if constexpr (kTraversal == TraversalMode::kFlat) {
    const int64_t first = block.offset / width, last = (block.offset + block.size - 1) / width;
    const int64_t found = entry.FindRow(first);
    if (found == entry.gradient_rows || entry.rows[found] > last) return g;
    if (first < last) {
      const int64_t candidate_count = Min(entry.gradient_rows - found, last - first + 1);
      KO_EACH(i) {
        const int64_t element = block.offset + GetIndexInBlock(i), row = element / width;
        const int64_t row_index = found + LowerBound(entry.rows + found, candidate_count, row);
        if (GetIndexInBlock(i) < block.size && row_index < found + candidate_count &&
            entry.rows[row_index] == row) {
          g[i] = LoadElement<kRealDType>(entry.gradient, element + (row_index - row) * width);
        }
      }
      return g;
    }
    offset = block.offset + (found - first) * width;
  }
  if (offset < 0) return g;
  WithSpan(offset, block.size, AreAligned(entry.gradient),
           [&](auto span) { g = span.template Load<kRealDType>(entry.gradient); });
  return g;
}

// Returns the gradient unchanged, or `gradient * unscale + accumulator` if there is an accumulator.
template <class Span>
KO_DEVICE Tile<Real> LoadGradient(const Entry& entry, const Block& block, Span span, Real unscale) {
  Tile<Real> g = {};
  if (!HasFlag(kHasGradient)) return g;
  g = HasFlag(kSparse) ? LoadSparseGradient(entry, block)
                       : span.template Load<kGradientDType>(entry.gradient);
  if (HasFlag(kHasAccumulator)) {
    const Tile<Real> sum = span.template Load<kRealDType>(entry.accumulator);
    KO_EACH(i) g[i] = g[i] * unscale + sum[i];
  }
  return g;
}

template <class Span>
KO_DEVICE void AddSquares(Span span, const Tile<Real>& tile, SumOfSquares& sum) {
  KO_EACH(i) AddSquare(span.Contains(i) ? tile[i] : 0, sum);
}

using WeightCodec = HalfCodec<kDType == DType::kFloat16>;

// Loads a weight or its moving average, reconciled with its master.
template <class Span>
KO_DEVICE Tile<Real> LoadWeight(Span span, const void* stored, const void* master) {
  Tile<Real> w = span.template Load<kDType>(stored);
  if (HasFlag(kHasMaster)) {
    using F = Format<kDType>;
    const Tile<Real> master_value = span.template Load<kRealDType>(master);
    KO_EACH(i)
    w[i] =
        ReconcileMasterWeight(w[i], master_value[i], F::ToComputeType(F::Round(master_value[i])));
  }
  if (HasFlag(kHasCorrection)) {
    const auto corrections = span.template Read<int8_t>(master);
    KO_EACH(i) w[i] = WeightCodec::ApplyCorrection(float(w[i]), int32_t{corrections[i]});
  }
  return w;
}

template <class Span>
KO_DEVICE void StoreWeight(Span span, Tile<Real> w, void* stored, void* master, uint64_t key) {
  if (HasFlag(Flag(kHasCorrection | kRoundWeightStochastically))) {
    const uint32_t seed = MakeWeightNoiseSeed(key);
    Tile<uint8_t> corrections;
    KO_EACH(i) {
      const int32_t noise = seed + static_cast<uint32_t>(span.GetOffset(i)) * kNoiseStride;
      int32_t correction = 0;
      w[i] = WeightCodec::Round<HasFlag(kHasCorrection)>(float(w[i]), noise, correction);
      corrections[i] = correction;
    }
    if (HasFlag(kHasCorrection)) span.Write(corrections, master);
  }
  if (HasFlag(kHasMaster)) span.template Store<kRealDType>(w, master);
  span.template Store<kDType>(w, stored);
}

// Returns the row or column factor in `slot` for each element of a block.
KO_DEVICE Tile<Real> LoadFactors(const Entry& entry, int slot, const Block& block) {
  Tile<Real> factors = {};
  KO_UNROLL for (int first = 0; first < kPerLane; first += kPack) {
    MatrixCursor cursor(entry, block.offset + GetIndexInBlock(first));
    KO_UNROLL for (int i = first; i < first + kPack; ++i, cursor.Advance(1)) {
      if (GetIndexInBlock(i) < block.size)
        factors[i] = LoadElement<kRealDType>(entry.slots[slot], cursor.GetIndex(slot));
    }
  }
  return factors;
}

// Returns the value of the row slot `slot` for each element of a block.
template <class Span>
KO_DEVICE Tile<Real> LoadRowSlot(const Entry& entry, int slot, const Block& block, Span span) {
  const RowLocator locator(block, entry.row_width);
  Tile<Real> values = {};
  KO_EACH(i) {
    if (!span.Contains(i)) continue;
    const int64_t row = kIsGathered ? entry.rows[locator.GetRow(i)] : locator.GetRow(i);
    values[i] = LoadElement<kRealDType>(entry.slots[slot], row);
  }
  return values;
}

// One of the rule's slots, in one block.
template <int kSlot>
struct SlotTile {
  static constexpr bool kPresent = kSlots >> kSlot & 1;
  static constexpr bool kIsRowSlot = kRowSlots >> kSlot & 1;
  static constexpr bool kSigned = !(kUnsignedSlots >> kSlot & 1);
  Tile<Real> values = {};

  static KO_DEVICE uint8_t& GetExponent(const Entry& entry, const Block& block) {
    return AssumeGlobal(static_cast<uint8_t*>(entry.slots[kSlot]))[entry.size + block.index];
  }

  template <class Span>
  KO_DEVICE void Load(const Entry& entry, const Block& block, Span span) {
    if (!kPresent) return;
    if (kIsRowSlot) {
      values = LoadRowSlot(entry, kSlot, block, span);
    } else if (SelectedRule::kIsFactored) {
      values = LoadFactors(entry, kSlot, block);
    } else if (kSlotDType == DType::kInt8) {
      const int32_t exponent = GetExponent(entry, block);
      const auto codes = span.template Read<int8_t>(entry.slots[kSlot]);
      KO_EACH(i) {
        const int32_t bits = Decode<kSigned, int32_t>(codes[i], exponent);
        values[i] = exponent == kNotFiniteExponent ? GetNan() : FromBits(ShiftLeft<16>(bits));
      }
    } else {
      values = span.template Load<kSlotDType>(entry.slots[kSlot]);
    }
  }

  template <class Span>
  KO_DEVICE void Store(const Entry& entry, const Block& block, Span span, uint64_t key) const {
    if (!kPresent || kIsRowSlot || SelectedRule::kIsFactored) return;
    if (!HasFlag(kRoundStochastically))
      return span.template Store<kSlotDType>(values, entry.slots[kSlot]);
    const uint32_t seed = MakeNoiseSeed(key, block.offset, kSlot);
    constexpr int kDroppedBits =
        kSlotDType == DType::kInt8 ? kInt8DroppedBits : kBFloat16DroppedBits;
    Tile<int16_t> bits;
    KO_EACH(i) {
      const int32_t noise = seed + GetIndexInBlock(i) * kNoiseStride;
      bits[i] = ShiftRight<16>(RoundStochastically(float(values[i]), noise, kDroppedBits));
    }
    if (kSlotDType == DType::kBFloat16) return span.Write(bits, entry.slots[kSlot]);
    int32_t largest = 0;
    KO_EACH(i) if (span.Contains(i)) largest = IntMax(largest, GetMagnitudeBits<int32_t>(bits[i]));
    const int32_t exponent = ComputeBlockExponent(WarpMax(largest));
    Tile<uint8_t> codes;
    KO_EACH(i) codes[i] = Encode<kSigned, int32_t>(bits[i], exponent);
    span.Write(codes, entry.slots[kSlot]);
    if (GetLane() == 0) GetExponent(entry, block) = exponent;
  }
};

// Updates the weight, slots, average and accumulator of one chunk. Pass::kNorms writes nothing and
// only accumulates the norms for the trust ratio.
template <class Rule>
KO_DEVICE void UpdateChunk(const StepLaunch& launch, const Entry& entry, Chunk chunk,
                           SumOfSquares* sums) {
  const Step& step = launch.step;
  const double action = step.scalars[kAction];
  const bool update = action == kUpdate;
  if (!update && (kPass == Pass::kNorms || action != kAccumulate)) {
    if constexpr (kOutputsDirection) {
      ForEachBlock(entry, chunk, [&](const Block&, auto span) {
        span.template Store<kRealDType>(Tile<Real>{}, entry.direction);
      });
    }
    return;
  }
  const bool uses_trust_ratio =
      (Rule::kHasTrustRatio || Rule::kIsFactored) && kPass == Pass::kApply;
  const Rule rule(
      MakeRuleInputs(step, entry, uses_trust_ratio ? launch.trust_ratios[chunk.entry] : 1));
  const GradientPreprocessor<Real> preprocessor(step, entry, launch.original_indices[chunk.entry]);
  const WeightAverage<Real> moving_average(step.scalars[kAverageMomentum]);
  const bool overwrite = HasFlag(kHasAverage) && step.scalars[kOverwriteWithAverage] != 0;
  const uint64_t key = MakeNoiseKey(step.scalars[kStepCount], entry.position);
  const Real unscale = *launch.unscale;

  // All loads come before any arithmetic, so that they are in flight together.
  ForEachBlock(entry, chunk, [&](const Block& block, auto span) {
    const bool applies_rule =
        HasFlag(kHasGradient) && update && block.touched && !preprocessor.is_idle;
    // A branch would delay the later loads, so it is used only where it often avoids them.
    const bool loads_state =
        applies_rule ||
        !(HasFlag(kHasAccumulator) || (HasFlag(kLazy) && kTraversal == TraversalMode::kAllRows));
    Tile<Real> weight = {}, average = {};
    SlotTile<0> slot_0;
    SlotTile<1> slot_1;
    SlotTile<2> slot_2;
    if (loads_state || HasFlag(kHasAverage)) weight = LoadWeight(span, entry.weight, entry.master);
    if (HasFlag(kHasAverage)) average = LoadWeight(span, entry.average, entry.average_master);
    if (loads_state) {
      slot_0.Load(entry, block, span);
      slot_1.Load(entry, block, span);
      slot_2.Load(entry, block, span);
    }
    const Tile<Real> gradient = LoadGradient(entry, block, span, unscale);

    Tile<Real> updated = weight, g = gradient;
    KO_EACH(i) preprocessor(g[i], updated[i]);
    KO_EACH(i) {
      State<Real, kSlots> s = {{slot_0.values[i], slot_1.values[i], slot_2.values[i]}};
      if constexpr (Rule::kRowSlots != 0) {
        const Real row_factor = rule.GetRowFactor(s);
        KO_UNROLL for (int k = 0; k < kMaxSlots; ++k) if (kRowSlots >> k & 1) s[k] = row_factor;
      }
      if constexpr (kPass == Pass::kNorms && Rule::kHasTrustRatio) {
        g[i] = rule.ComputeDirection(g[i], s);
      } else {
        rule(g[i], updated[i], s);
      }
      slot_0.values[i] = s[0], slot_1.values[i] = s[1], slot_2.values[i] = s[2];
    }
    if (kPass == Pass::kNorms) {
      if (applies_rule)
        AddSquares(span, updated, sums[kWeightSum]), AddSquares(span, g, sums[kDirectionSum]);
      return;
    }

    if (applies_rule) {
      slot_0.Store(entry, block, span, key);
      slot_1.Store(entry, block, span, key);
      slot_2.Store(entry, block, span, key);
    }
    if constexpr (kOutputsDirection)
      span.template Store<kRealDType>(applies_rule ? updated : Tile<Real>{}, entry.direction);
    const bool changed = applies_rule && !preprocessor.is_frozen && !kOutputsDirection;
    if (changed) weight = updated;
    if (HasFlag(kHasAverage)) {
      KO_EACH(i) average[i] = moving_average(average[i], weight[i]);
      StoreWeight(span, average, entry.average, entry.average_master, key);
      if (overwrite) weight = average;
    }
    if (changed || overwrite) StoreWeight(span, weight, entry.weight, entry.master, key);
    if (step.norms) AddSquares(span, gradient, sums[kGradientSum]);
    if (HasFlag(kHasAccumulator) &&
        (update ? entry.has(kResetsAccumulator) : HasFlag(kHasGradient))) {
      span.template Store<kRealDType>(update ? Tile<Real>{} : gradient, entry.accumulator);
    }
  });
}

// The number of thread blocks on a multiprocessor limits their registers. With three, the other
// blocks keep the memory bus busy while one reads its tables. Entries with more arrays would spill
// registers.
constexpr bool kHasFewArrays =
    kSlots < 4 && kSlotDType != DType::kInt8 &&
    !HasFlag(Flag(kHasMaster | kHasCorrection | kHasAccumulator | kHasAverage | kSparse));
constexpr int kMinBlocksPerMultiprocessor = sizeof(Real) == 8         ? 1
                                            : !kHasFewArrays          ? 2
                                            : kPass == Pass::kMeasure ? 6
                                                                      : 3;

extern "C" __global__ __launch_bounds__(
    kThreadsPerBlock, kMinBlocksPerMultiprocessor) void RunChunks(const StepLaunch launch) {
  const int64_t index = launch.first_chunk + blockIdx.x;
  const Chunk chunk = launch.chunks[index];
  Entry entry = *AssumeGlobal(launch.chunks.entries + chunk.entry);
  entry.decay_count = kDecayCount;  // A compile-time count removes a loop for each element.
  SumOfSquares sums[GetSumCount(Pass::kNorms)];
  if (*launch.has_invalid_rows) {
    sums[kGradientSum].medium = GetNan();
  } else if constexpr (kPass == Pass::kMeasure) {
    const Real unscale = *launch.unscale;
    ForEachBlock(entry, chunk, [&](const Block& block, auto span) {
      AddSquares(span, LoadGradient(entry, block, span, unscale), sums[kGradientSum]);
    });
  } else {
    UpdateChunk<SelectedRule>(launch, entry, chunk, sums);
  }
  constexpr int kSumCount = GetSumCount(kPass);
  if (kPass != Pass::kNorms && !launch.step.norms) return;
  KO_UNROLL for (int i = 0; i < kSumCount; ++i) {
    const SumOfSquares total = ThreadGroup().ReduceSum(sums[i], sizeof(Real) == 8);
    if (threadIdx.x == 0) launch.sums[index * kSumCount + i] = total;
  }
}

}  // namespace keras_opt::cuda
