// Lamb. A read-only pass first computes the norms of the weight and of ComputeDirection. Their
// ratio, the trust ratio, then scales the learning rate through RuleInputs::scale.
template <class T>
struct Lamb : RuleDefaults {
  KO_ARGUMENTS(kBeta1, kBeta2, kEpsilon, kBeta1Power, kBeta2Power);
  KO_SLOTS(kMomentum, kVelocity);
  static constexpr int kUnsignedSlots = MakeSlotMask(Slot::kVelocity);
  static constexpr bool kHasTrustRatio = true;

  Moments<T> moments;
  T epsilon, rate, correction_1, correction_2;

  KO_INLINE static void DeriveArguments(RuleArguments arguments, double update_number, double&) {
    arguments[Argument::kBeta1Power] = pow(arguments[Argument::kBeta1], update_number);
    arguments[Argument::kBeta2Power] = pow(arguments[Argument::kBeta2], update_number);
  }

  KO_INLINE explicit Lamb(const RuleInputs& inputs)
      : moments(inputs[Argument::kBeta1], inputs[Argument::kBeta2]),
        epsilon(GetNonzeroRootEpsilon<T>(inputs[Argument::kEpsilon])),
        rate(inputs.rate()),
        correction_1(1 / (1 - inputs[Argument::kBeta1Power])),
        correction_2(1 / (1 - inputs[Argument::kBeta2Power])) {}

  template <class V, int kSlots>
  KO_INLINE V ComputeDirection(V g, State<V, kSlots>& state) const {
    moments.Update(g, state[Slot::kMomentum], state[Slot::kVelocity]);
    return state[Slot::kMomentum] * correction_1 /
           (Sqrt(state[Slot::kVelocity] * correction_2) + epsilon);
  }

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    w = w - ComputeDirection(g, state) * rate;
  }
};
