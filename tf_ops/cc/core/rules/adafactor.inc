// The arguments and the step size that Adafactor and FactoredAdafactor share.
struct AdafactorDefaults : RuleDefaults {
  KO_ARGUMENTS(kBeta2Decay, kEpsilon1, kEpsilon2, kClipThreshold, kOneMinusBeta2, kMaxRate);

  KO_INLINE static void DeriveArguments(RuleArguments arguments, double update_number, double&) {
    arguments[Argument::kOneMinusBeta2] = pow(update_number, arguments[Argument::kBeta2Decay]);
    arguments[Argument::kMaxRate] = 1 / sqrt(update_number);
  }

  // Scales the step by the root mean square of the weight, and clips that of the direction.
  KO_INLINE static double ComputeTrustRatio(const RuleInputs& inputs, TrustRatioNorms norms) {
    const double root_size = sqrt(static_cast<double>(norms.size));
    const double weight_rms = norms.weight / root_size, min_rms = inputs[Argument::kEpsilon2];
    const double excess = norms.direction / root_size / inputs[Argument::kClipThreshold];
    return (weight_rms < min_rms ? min_rms : weight_rms) / (excess < 1 ? 1 : excess);
  }

  KO_INLINE static double GetRate(const RuleInputs& inputs) {
    return Min(inputs.learning_rate, inputs[Argument::kMaxRate]) * inputs.scale;
  }
};

// Adafactor's moving average of squared gradients, for an element, a row or a column.
template <class T>
struct AdafactorMoment {
  T beta_2, one_minus_beta_2, epsilon;

  KO_INLINE explicit AdafactorMoment(const RuleInputs& inputs)
      : beta_2(1 - inputs[AdafactorDefaults::Argument::kOneMinusBeta2]),
        one_minus_beta_2(inputs[AdafactorDefaults::Argument::kOneMinusBeta2]),
        epsilon(inputs[AdafactorDefaults::Argument::kEpsilon1]) {}

  template <class V>
  KO_INLINE V Update(V moment, V mean_square) const {
    return moment * beta_2 + (mean_square + epsilon) * one_minus_beta_2;
  }

  // Returns `value / sqrt(moment)`, which is finite for a `moment` of zero too.
  template <class V>
  KO_INLINE static V DivideByRoot(V value, V moment) {
    return value / Sqrt(Max(moment, V(GetNonzeroEpsilon<T>(0))));
  }
};

// Adafactor for a scalar or a vector, which has a second moment for each element.
template <class T>
struct Adafactor : AdafactorDefaults {
  KO_SLOTS(kVelocity);
  static constexpr int kUnsignedSlots = MakeSlotMask(Slot::kVelocity);
  static constexpr bool kHasTrustRatio = true;

  AdafactorMoment<T> moment;
  T rate;

  KO_INLINE explicit Adafactor(const RuleInputs& inputs) : moment(inputs), rate(GetRate(inputs)) {}

  template <class V, int kSlots>
  KO_INLINE V ComputeDirection(V g, State<V, kSlots>& state) const {
    state[Slot::kVelocity] = moment.Update(state[Slot::kVelocity], g * g);
    return moment.DivideByRoot(g, state[Slot::kVelocity]);
  }

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    w = w - ComputeDirection(g, state) * rate;
  }
};
