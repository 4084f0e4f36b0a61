// Measure and Apply on the CPU.
#include "cpu/step/step.h"

#include "core/rules/table.h"
#include "core/step/chunks.h"
#include "core/sum_of_squares.h"
#include "cpu/parallel.h"
#include "cpu/simd/targets.h"
#include "cpu/step/factors.h"
#include "cpu/step/short_rows.h"

#ifndef KERAS_OPT_CPU_STEP_STEP_CC_
#define KERAS_OPT_CPU_STEP_STEP_CC_
namespace keras_opt::cpu {

struct ChunkSums {
  void operator+=(const ChunkSums& other) {
    gradient += other.gradient;
    weight += other.weight;
    direction += other.direction;
  }

  SumOfSquares gradient, weight, direction;
};

}  // namespace keras_opt::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/step/step.cc"
#include "hwy/foreach_target.h"

#include "cpu/step/bfloat16_adam-inl.h"
#include "cpu/step/factor_strip-inl.h"
#include "cpu/step/row_factors-inl.h"
#include "cpu/step/rule-inl.h"
#include "cpu/step/strip_iterator-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keras_opt::cpu::HWY_NAMESPACE {
namespace {

// Updates the weight, slots, average and accumulator of one chunk. If `is_norm_pass` is true, it
// writes nothing and only accumulates the norms for the trust ratio.
template <class T>
class ChunkUpdate {
 public:
  ChunkUpdate(const Step& step, const Entry& entry, Chunk chunk, double trust_ratio,
              bool is_norm_pass)
      : step_(step),
        entry_(entry),
        is_norm_pass_(is_norm_pass),
        iterator_(entry, chunk),
        preprocessor_(step, entry, chunk.entry),
        rule_(step.rule, MakeRuleInputs(step, entry, trust_ratio), entry.slot_mask(), is_norm_pass,
              IsQuantized()),
        prefetcher_(entry, IsQuantized()),
        noise_key_(MakeNoiseKey(step.scalars[kStepCount], entry.position)),
        row_factors_(entry, chunk, rule_, preprocessor_, step.scalars[kUnscale]) {}

  ChunkSums Run() {
    const bool update = step_.scalars[kAction] == double{kUpdate};
    while (iterator_.Advance()) {
      const int64_t n = iterator_.strip.size;
      T* accumulator = iterator_.accumulator();
      const T* gradient = nullptr;
      if (entry_.has(kHasGradient)) {
        gradient = accumulator ? iterator_.LoadAccumulatedGradient(step_.scalars[kUnscale])
                               : iterator_.LoadGradient();
      }
      const bool applies_rule = gradient && update && !preprocessor_.is_idle &&
                                (!entry_.has(kLazy) || iterator_.IsRowTouched());
      if (is_norm_pass_) {
        if (applies_rule) AccumulateTrustRatioNorms(gradient);
        continue;
      }
      if (entry_.direction && !applies_rule) std::fill_n(GetDirection(), n, 0);
      if (applies_rule || entry_.average) UpdateStrip(applies_rule ? gradient : nullptr);
      if (gradient && step_.norms && !(applies_rule && GetFusedSquareAccumulator()))
        gradient_squares_.Add(gradient, n);
      if (accumulator && gradient && !update) StoreBlock(gradient, n, kDTypeOf<T>, accumulator);
      if (accumulator && update && entry_.has(kResetsAccumulator)) std::fill_n(accumulator, n, 0);
    }
    return {gradient_squares_.GetTotal(), weight_squares_.GetTotal(),
            direction_squares_.GetTotal()};
  }

 private:
  using V = Lanes<T>;

  KO_INLINE WeightStrip<T> LoadWeight() {
    return {entry_, entry_.weight, entry_.master, iterator_.strip, weight_};
  }

  KO_INLINE T* GetDirection() const {
    return static_cast<T*>(entry_.direction) + iterator_.strip.offset;
  }

  KO_INLINE SquareAccumulator<float>* GetFusedSquareAccumulator() {
    if constexpr (sizeof(T) == 4) {
      if (step_.norms && !is_norm_pass_) return &gradient_squares_;
    }
    return nullptr;
  }

  KO_INLINE StripOperands<T> LoadOperands(const T* gradient, const T* weight, T* new_weight) {
    return {PadToLanes(iterator_.strip.size),
            prefetcher_.BeginStrip(iterator_.GetPrefetchOffset(), iterator_.strip.size),
            gradient,
            weight,
            {LoadSlot(0), LoadSlot(1), LoadSlot(2)},
            noise_key_,
            iterator_.strip.offset,
            entry_.slot_dtype == DType::kInt8 ? kInt8DroppedBits : kBFloat16DroppedBits,
            new_weight,
            GetFusedSquareAccumulator(),
            scratch_};
  }

  void AccumulateTrustRatioNorms(const T* gradient) {
    const int64_t n = iterator_.strip.size;
    rule_(preprocessor_, LoadOperands(gradient, LoadWeight().values, weight_));
    ClearPadding(weight_, n);
    ClearPadding(scratch_, n);
    weight_squares_.Add(weight_, n);
    direction_squares_.Add(scratch_, n);
  }

  KO_INLINE void UpdateStrip(const T* gradient) {
    const WeightStrip<T> weight = LoadWeight();
    bool changed = false;
    if (gradient) {
      changed = !preprocessor_.is_frozen && !entry_.direction;
      if (entry_.row_slots) row_factors_.Update(iterator_, gradient, weight.values);
      const StripOperands<T> operands =
          LoadOperands(gradient, weight.values, changed ? weight.values : scratch_);
      rule_(preprocessor_, operands);
      for (int k = 0; k < kMaxSlots; ++k) {
        if (operands.slots[k] && !entry_.is_factored() && !entry_.is_row_slot(k))
          StoreSlot(k, operands.slots[k]);
      }
      if (entry_.direction) std::copy_n(scratch_, iterator_.strip.size, GetDirection());
    }
    if (entry_.average) changed |= UpdateAverage(weight.values);
    if (changed) weight.Store(noise_key_);
  }

  // Updates the moving average, and returns whether it overwrote `weight`.
  bool UpdateAverage(T* weight) {
    const WeightStrip<T> average(entry_, entry_.average, entry_.average_master, iterator_.strip,
                                 scratch_);
    const WeightAverage<T> moving_average(step_.scalars[kAverageMomentum]);
    const bool overwrite = step_.scalars[kOverwriteWithAverage] != 0;
    for (int64_t i = 0, n = PadToLanes(average.size); i < n; i += V::kCount) {
      const V new_average = moving_average(V::Load(average.values + i), V::Load(weight + i));
      new_average.Store(average.values + i);
      if (overwrite) new_average.Store(weight + i);
    }
    average.Store(noise_key_);
    return overwrite;
  }

  KO_INLINE bool IsQuantized() const { return sizeof(T) == 4 && entry_.has(kRoundStochastically); }

  KO_INLINE void* LoadSlot(int k) {
    void* slot = entry_.slots[k];
    if (!slot) return nullptr;
    const Strip strip = iterator_.strip;
    if (entry_.is_row_slot(k)) return row_factors_.factors();
    if (entry_.is_factored()) return LoadFactors(entry_, k, strip, slots_[k]);
    if (IsQuantized()) return quantized_[k].Load(entry_, k, kRules[step_.rule].is_signed(k), strip);
    return LoadBlock(GetAddress(slot, entry_.slot_dtype, strip.offset), entry_.slot_dtype,
                     strip.size, slots_[k]);
  }

  KO_INLINE void StoreSlot(int k, void* values) {
    const Strip strip = iterator_.strip;
    if (IsQuantized())
      return quantized_[k].Store(entry_, k, kRules[step_.rule].is_signed(k), strip);
    StoreBlock(static_cast<T*>(values), strip.size, entry_.slot_dtype,
               GetAddress(entry_.slots[k], entry_.slot_dtype, strip.offset));
  }

  QuantizedStrip quantized_[kMaxSlots];
  alignas(64) T weight_[kStripSize];
  alignas(64) T scratch_[kStripSize];
  alignas(64) T slots_[kMaxSlots][kStripSize + kMaxLanes];
  SquareAccumulator<T> gradient_squares_, weight_squares_, direction_squares_;
  const Step& step_;
  const Entry& entry_;
  const bool is_norm_pass_;
  StripIterator<T> iterator_;
  const GradientPreprocessor<T> preprocessor_;
  const AnyRule<T> rule_;
  const Prefetcher<T> prefetcher_;
  const uint64_t noise_key_;
  RowFactors<T> row_factors_;
};

ChunkSums ApplyChunk(const Step& step, const Entry& entry, Chunk chunk, double trust_ratio,
                     bool is_norm_pass) {
  ChunkSums sums;
  chunk.first_block = TryUpdateBFloat16Adam(step, entry, chunk, sums.gradient);
  if (chunk.first_block == chunk.end_block) return sums;
  sums += entry.dtype == DType::kFloat64
              ? ChunkUpdate<double>(step, entry, chunk, trust_ratio, is_norm_pass).Run()
              : ChunkUpdate<float>(step, entry, chunk, trust_ratio, is_norm_pass).Run();
  return sums;
}

template <class T>
ChunkSums MeasureChunkAs(const Entry& entry, Chunk chunk, double unscale) {
  SquareAccumulator<T> squares;
  for (StripIterator<T> iterator(entry, chunk); iterator.Advance();) {
    squares.Add(
        entry.accumulator ? iterator.LoadAccumulatedGradient(unscale) : iterator.LoadGradient(),
        iterator.strip.size);
  }
  return {squares.GetTotal(), {}, {}};
}

ChunkSums MeasureChunk(const Entry& entry, Chunk chunk, double unscale) {
  if (!entry.has(kHasGradient)) return {};
  ChunkSums sums;
  const bool is_bfloat16 = entry.gradient_dtype == DType::kBFloat16;
  if ((is_bfloat16 || entry.gradient_dtype == DType::kFloat32) &&
      entry.traversal == TraversalMode::kFlat && !entry.has(kSparse) && !entry.accumulator) {
    const int64_t begin = chunk.first_block * kBlockSize;
    const int64_t size = Min(chunk.end_block * kBlockSize, entry.size) - begin;
    const void* values = GetAddress(entry.gradient, entry.gradient_dtype, begin);
    sums.gradient.medium =
        is_bfloat16 ? SumSquaresUnpadded(static_cast<const hwy::bfloat16_t*>(values), size)
                    : SumSquaresUnpadded(static_cast<const float*>(values), size);
    return sums;
  }
  return entry.dtype == DType::kFloat64 ? MeasureChunkAs<double>(entry, chunk, unscale)
                                        : MeasureChunkAs<float>(entry, chunk, unscale);
}

void ConvertChunk(const Entry& entry, Chunk chunk, bool is_signed, bool encode) {
  QuantizedStrip quantized;
  // A constant noise of half a quantization step rounds to nearest.
  StochasticRounder nearest(1u << 31, 0);
  for (StripIterator<float> iterator(entry, chunk); iterator.Advance();) {
    const Strip strip = iterator.strip;
    float* values = static_cast<float*>(entry.master) + strip.offset;
    if (encode) {
      ReadVectors(values, strip.size, [&](const float* operands, int64_t i) HWY_ATTR {
        nearest.Store(Floats::Load(operands), kInt8DroppedBits, quantized.bits() + i);
      });
      quantized.Store(entry, 0, is_signed, strip);
    } else {
      const int16_t* bits = quantized.Load(entry, 0, is_signed, strip);
      WriteVectors(values, strip.size, [&](float* operands, int64_t i) HWY_ATTR {
        ToComputeType<Floats>(bits + i).Store(operands);
      });
    }
  }
}

}  // namespace
}  // namespace keras_opt::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keras_opt::cpu {
namespace {

namespace baseline = HWY_NAMESPACE;

HWY_EXPORT(ApplyChunk);
HWY_EXPORT(MeasureChunk);
HWY_EXPORT(ConvertChunk);

constexpr int64_t kBlocksPerChunk = 256;

// Runs `task` on every chunk, and reduces the sums of each entry in chunk order.
std::vector<ChunkSums> ForEachChunk(const ThreadPool& thread_pool,
                                    const std::vector<Entry>& entries, int64_t bytes_per_element,
                                    const std::function<ChunkSums(const Entry&, Chunk)>& task) {
  std::vector<int64_t> starts(entries.size() + 1);
  const Chunks chunks = Chunks::Plan(entries.data(), entries.size(), kBlocksPerChunk, starts.data(),
                                     /*aligns_row_slots=*/true);
  int64_t elements = 0;
  // A row costs at least a cache line.
  for (const Entry& entry : entries) elements += entry.grid.lines * (entry.grid.width + 16);
  std::vector<ChunkSums> chunk_sums(chunks.size());
  ParallelFor(thread_pool, chunks.size(), elements * bytes_per_element, [&](int64_t i) {
    const Chunk chunk = chunks[i];
    chunk_sums[i] = task(entries[chunk.entry], chunk);
  });
  std::vector<ChunkSums> totals(entries.size());
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    for (int64_t i = starts[entry]; i < starts[entry + 1]; ++i) totals[entry] += chunk_sums[i];
  }
  return totals;
}

void WriteNorms(const std::vector<Entry>& entries, const std::vector<ChunkSums>& sums,
                double unscale, double* norms) {
  for (size_t i = 0; i < entries.size(); ++i) {
    norms[i] = baseline::UnscaleNorm(entries[i], sums[i].gradient.GetNorm(), unscale);
  }
}

void CheckRows(const std::vector<Entry>& entries) {
  for (const Entry& entry : entries) {
    int64_t previous = -1;
    for (int64_t i = 0; i < entry.gradient_rows; previous = entry.rows[i++]) {
      const int64_t row = entry.rows[i];
      KO_REQUIRE(row == kNoRow || (previous < row && row < entry.row_count),
                 "`rows` must be sorted, unique and below ", entry.row_count, ". Received ", row,
                 " after ", previous, ".");
    }
  }
}

void ConvertState(const ThreadPool& thread_pool, Grid grid, bool is_signed, const float* values,
                  const int8_t* state, bool encode) {
  Entry entry = {};
  entry.grid = grid;
  entry.size = grid.lines * grid.width;
  entry.slot_dtype = DType::kInt8;
  entry.master = const_cast<float*>(values);
  entry.slots[0] = const_cast<int8_t*>(state);
  ForEachChunk(thread_pool, {entry}, 5, [&](const Entry& entry, Chunk chunk) {
    HWY_DYNAMIC_DISPATCH(ConvertChunk)(entry, chunk, is_signed, encode);
    return ChunkSums();
  });
}

}  // namespace

void Measure(const ThreadPool& thread_pool, const std::vector<Entry>& entries,
             const double* unscale, double* norms) {
  CheckRows(entries);
  const auto sums = ForEachChunk(thread_pool, entries, 4, [&](const Entry& entry, Chunk chunk) {
    return HWY_DYNAMIC_DISPATCH(MeasureChunk)(entry, chunk, *unscale);
  });
  WriteNorms(entries, sums, *unscale, norms);
}

void Apply(const ThreadPool& thread_pool, const std::vector<Entry>& entries, const Step& step) {
  CheckRows(entries);
  const double action = step.scalars[kAction];
  if (action != double{kUpdate} && action != double{kAccumulate}) {
    if (step.norms) std::fill_n(step.norms, entries.size(), 0.0);
    for (const Entry& entry : entries) {
      const int64_t bytes = entry.size * GetByteWidth(GetComputeType(entry.dtype));
      if (entry.direction) std::fill_n(static_cast<char*>(entry.direction), bytes, 0);
    }
    return;
  }
  if (action == double{kUpdate} && kRules[step.rule].is_factored) {
    return ApplyFactored(thread_pool, entries, step,
                         [](const Step& step, const Entry& entry, Chunk chunk, double trust_ratio) {
                           HWY_DYNAMIC_DISPATCH(ApplyChunk)(step, entry, chunk, trust_ratio, false);
                         });
  }
  std::vector<double> trust_ratios(entries.size(), 1);
  const auto run_pass = [&](bool is_norm_pass) {
    return ForEachChunk(thread_pool, entries, 24, [&](const Entry& entry, Chunk chunk) {
      ChunkSums sums;
      const auto update = [&](const Entry& part, Chunk blocks) {
        sums += HWY_DYNAMIC_DISPATCH(ApplyChunk)(step, part, blocks, trust_ratios[chunk.entry],
                                                 is_norm_pass);
      };
      HasShortRows(entry) ? ForGatheredRows(entry, chunk, update) : update(entry, chunk);
      return sums;
    });
  };
  if (action == double{kUpdate} && kRules[step.rule].has_trust_ratio) {
    const auto sums = run_pass(true);
    for (size_t i = 0; i < entries.size(); ++i) {
      trust_ratios[i] = baseline::ComputeTrustRatio(
          step.rule, baseline::MakeRuleInputs(step, entries[i], 1),
          {entries[i].size, sums[i].weight.GetNorm(), sums[i].direction.GetNorm()});
    }
  }
  const auto sums = run_pass(false);
  if (step.norms) WriteNorms(entries, sums, step.scalars[kUnscale], step.norms);
}

void EncodeState(const ThreadPool& thread_pool, Grid grid, bool is_signed, const float* values,
                 int8_t* state) {
  ConvertState(thread_pool, grid, is_signed, values, state, true);
}

void DecodeState(const ThreadPool& thread_pool, Grid grid, bool is_signed, const int8_t* state,
                 float* values) {
  ConvertState(thread_pool, grid, is_signed, values, state, false);
}

}  // namespace keras_opt::cpu
#endif  // HWY_ONCE
