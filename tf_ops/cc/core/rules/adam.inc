// Adam, or AMSGrad if kVelocityHat, the maximum of the velocity, is present. With kPaperEpsilon,
// epsilon is added after the bias correction of the velocity instead of before it.
template <class T>
struct Adam : RuleDefaults {
  KO_ARGUMENTS(kBeta1, kBeta2, kEpsilon, kBeta1Power, kBeta2Power, kNesterov, kPaperEpsilon);
  KO_SLOTS(kMomentum, kVelocity, kVelocityHat);
  static constexpr int kOptionalSlots = MakeSlotMask(Slot::kVelocityHat);
  static constexpr int kUnsignedSlots = MakeSlotMask(Slot::kVelocity, Slot::kVelocityHat);

  Moments<T> moments;
  T beta_1, epsilon, alpha;
  bool nesterov;

  KO_INLINE static void DeriveArguments(RuleArguments arguments, double update_number, double&) {
    arguments[Argument::kBeta1Power] = pow(arguments[Argument::kBeta1], update_number);
    arguments[Argument::kBeta2Power] = pow(arguments[Argument::kBeta2], update_number);
  }

  KO_INLINE explicit Adam(const RuleInputs& inputs)
      : moments(inputs[Argument::kBeta1], inputs[Argument::kBeta2]),
        beta_1(inputs[Argument::kBeta1]),
        nesterov(inputs[Argument::kNesterov] != 0) {
    const double correction = sqrt(1 - inputs[Argument::kBeta2Power]);
    alpha = inputs.rate() * correction / (1 - inputs[Argument::kBeta1Power]);
    const double epsilon_scale = inputs[Argument::kPaperEpsilon] != 0 ? correction : 1;
    epsilon = GetNonzeroRootEpsilon<T>(inputs[Argument::kEpsilon] * epsilon_scale);
  }

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    moments.Update(g, state[Slot::kMomentum], state[Slot::kVelocity]);
    UpdateVelocityHat(state);
    w = w - GetNumerator(g, state[Slot::kMomentum]) * alpha / GetDenominator(state);
  }

  template <class V, int kSlots>
  KO_INLINE static void UpdateVelocityHat(State<V, kSlots>& state) {
    if (state.has(Slot::kVelocityHat)) {
      state[Slot::kVelocityHat] = Max(state[Slot::kVelocity], state[Slot::kVelocityHat]);
    }
  }

  template <class V>
  KO_INLINE V GetNumerator(V g, V momentum) const {
    return nesterov ? momentum * beta_1 + g * moments.one_minus_beta_1 : momentum;
  }

  template <class V, int kSlots>
  KO_INLINE V GetDenominator(State<V, kSlots>& state) const {
    const V v = state[state.has(Slot::kVelocityHat) ? Slot::kVelocityHat : Slot::kVelocity];
    return Sqrt(v) + epsilon;
  }
};
