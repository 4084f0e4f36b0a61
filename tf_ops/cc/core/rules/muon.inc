// The arguments of Muon and MuonAdam, which receive the same `scalars`. kAdamWeightDecay reaches a
// weight through `options`, as the optimizer's own weight decay does.
struct MuonArguments : RuleDefaults {
  KO_ARGUMENTS(kAdamBeta1, kAdamBeta2, kEpsilon, kAdamLrRatio, kAdamWeightDecay, kMomentum,
               kNesterov, kBeta1Power, kBeta2Power);

  KO_INLINE static void DeriveArguments(RuleArguments arguments, double update_number, double&) {
    arguments[Argument::kBeta1Power] = pow(arguments[Argument::kAdamBeta1], update_number);
    arguments[Argument::kBeta2Power] = pow(arguments[Argument::kAdamBeta2], update_number);
  }
};

// The first phase of Muon. Its result is the direction that Newton-Schulz orthogonalizes.
template <class T>
struct Muon : MuonArguments {
  KO_SLOTS(kMomentum);
  static constexpr bool kOutputsDirection = true;

  T momentum;
  bool nesterov;

  KO_INLINE explicit Muon(const RuleInputs& inputs)
      : momentum(inputs[Argument::kMomentum]), nesterov(inputs[Argument::kNesterov] != 0) {}

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& direction, State<V, kSlots>& state) const {
    state[Slot::kMomentum] = state[Slot::kMomentum] * momentum + g;
    direction = nesterov ? state[Slot::kMomentum] * momentum + g : state[Slot::kMomentum];
  }
};
