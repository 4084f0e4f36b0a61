// The elementwise operations of a step other than the update rule.

// Unscales and clips the gradient of one weight, and applies coupled and decoupled weight decay.
template <class T>
struct GradientPreprocessor {
  T gradient_scale, clip_factor, clip_value, coupled_decay, weight_decay;
  int32_t decay_count;
  bool clips_by_value, has_coupled_decay;
  bool is_frozen;  // If true, the slots are updated but the weight is not.
  bool is_idle;    // If true, neither is updated.

  KO_INLINE GradientPreprocessor(const Step& step, const Entry& entry, int64_t index) {
    const double* options = step.options + entry.position * step.option_stride;
    // The contents of an accumulator are already unscaled.
    double scale =
        entry.has(kHasAccumulator) ? 1 / step.scalars[kAccumulationSteps] : step.scalars[kUnscale];
    double clip = step.clip_factors ? step.clip_factors[index] : 1;
    is_idle = clip == kIdleClipFactor;
    // Clipping a norm near the float32 maximum requires a factor below the float32 minimum, so part
    // of the factor moves to `scale`.
    if (clip < 0x1p-100) {
      clip *= 0x1p40;
      scale *= 0x1p-40;
    }
    gradient_scale = scale;
    clip_factor = clip;
    clip_value = step.scalars[kClipValue];
    coupled_decay = options[kCoupledDecay];
    weight_decay =
        options[kWeightDecay] * step.scalars[kLearningRate] * options[kLearningRateScale];
    decay_count = weight_decay == 0 ? 0 : entry.decay_count;
    clips_by_value = clip_value > 0;
    has_coupled_decay = coupled_decay != 0;
    is_frozen = options[kLearningRateScale] == 0;
  }

  template <class V>
  KO_INLINE void operator()(V& g, V& w) const {
    g = g * gradient_scale * clip_factor;
    if (KO_UNLIKELY(clips_by_value)) g = Clamp(g, V(-clip_value), V(clip_value));
    if (KO_UNLIKELY(has_coupled_decay)) g = g + w * coupled_decay;
    if (decay_count > 0) w = w - w * weight_decay;
    for (int32_t i = 1; KO_UNLIKELY(i < decay_count); ++i) w = w - w * weight_decay;
  }
};

KO_INLINE RuleInputs MakeRuleInputs(const Step& step, const Entry& entry, double trust_ratio) {
  const double* options = step.options + entry.position * step.option_stride;
  return {step.scalars + kRuleArguments, step.scalars[kLearningRate],
          options[kLearningRateScale] * trust_ratio, options[kWeightDecay]};
}

// Returns the norm of the unscaled gradient. With an accumulator, `norm` is already unscaled.
KO_INLINE double UnscaleNorm(const Entry& entry, double norm, double unscale) {
  return entry.has(kHasAccumulator) ? norm : norm * fabs(unscale);
}

// A master weight is used only while it rounds to the stored weight, so an external assignment to
// the weight overrides it.
template <class V>
KO_INLINE V ReconcileMasterWeight(V stored, V master, V rounded_master) {
  return Select(rounded_master == stored, master, stored);
}
