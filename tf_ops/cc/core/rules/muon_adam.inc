// Adam, for the weights that Muon does not orthogonalize. kAdamLrRatio scales the step but, as in
// Keras, not the weight decay.
template <class T>
struct MuonAdam : MuonArguments {
  KO_SLOTS(kMomentum, kVelocity);
  static constexpr int kUnsignedSlots = MakeSlotMask(Slot::kVelocity);

  Moments<T> moments;
  T epsilon, alpha;

  KO_INLINE explicit MuonAdam(const RuleInputs& inputs)
      : moments(inputs[Argument::kAdamBeta1], inputs[Argument::kAdamBeta2]),
        epsilon(GetNonzeroRootEpsilon<T>(inputs[Argument::kEpsilon])),
        alpha(inputs.rate() * inputs[Argument::kAdamLrRatio] *
              sqrt(1 - inputs[Argument::kBeta2Power]) / (1 - inputs[Argument::kBeta1Power])) {}

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    moments.Update(g, state[Slot::kMomentum], state[Slot::kVelocity]);
    w = w - state[Slot::kMomentum] * alpha / (Sqrt(state[Slot::kVelocity]) + epsilon);
  }
};
