// Schedule-free AdamW. The slot kMomentum holds the iterate z, and the weight holds
// y = (1 - beta_1) * z + beta_1 * x, where x is the average of z. x is never stored.
//
// The scalar state is the sum of the squared learning rates. It is positive after an update. The
// optimizer negates it when it assigns x to the weights, and the next update then derives y first.
// A state of zero also means that the weights hold x, and that all earlier rates count as equal.
//
// A velocity of zero marks an element that no update has reached, whose z is the weight. So the
// weights can be assigned between the creation of the slots and the first update.
template <class T>
struct ScheduleFreeAdamW : RuleDefaults {
  KO_ARGUMENTS(kBeta1, kBeta2, kEpsilon, kWarmupSteps, kBeta2Power, kWarmupFactor, kAverageRate,
               kHoldsAverage);
  KO_SLOTS(kMomentum, kVelocity);
  static constexpr int kUnsignedSlots = MakeSlotMask(Slot::kVelocity);
  // Nonzero, and large enough that a decay step does not make it subnormal.
  static constexpr T kMinVelocity = sizeof(T) == 8 ? 0x1p-990 : 0x1p-100;

  T one_minus_beta_2, epsilon, correction, rate, decay, average_rate, step_fraction, interpolation;

  KO_INLINE static void DeriveArguments(RuleArguments arguments, double update_number,
                                        double& state) {
    const double warmup_factor =
        update_number / fmax(arguments[Argument::kWarmupSteps], update_number);
    const double rate = arguments.learning_rate * warmup_factor, squared_rate = rate * rate;
    arguments[Argument::kBeta2Power] = pow(arguments[Argument::kBeta2], update_number);
    arguments[Argument::kWarmupFactor] = warmup_factor;
    arguments[Argument::kHoldsAverage] = state <= 0;
    state = fmax(state == 0 ? squared_rate * update_number : fabs(state) + squared_rate, 0x1p-1022);
    arguments[Argument::kAverageRate] = squared_rate / state;
  }

  KO_INLINE explicit ScheduleFreeAdamW(const RuleInputs& inputs)
      : one_minus_beta_2(1 - inputs[Argument::kBeta2]),
        epsilon(GetNonzeroRootEpsilon<T>(inputs[Argument::kEpsilon])),
        correction(1 / (1 - inputs[Argument::kBeta2Power])),
        rate(inputs.rate() * inputs[Argument::kWarmupFactor]),
        decay(inputs.rate() * inputs[Argument::kWarmupFactor] * inputs.weight_decay),
        average_rate(inputs[Argument::kAverageRate]),
        step_fraction(1 - inputs[Argument::kBeta1] * (1 - inputs[Argument::kAverageRate])),
        interpolation(inputs[Argument::kHoldsAverage] != 0 ? 1 - inputs[Argument::kBeta1] : 0) {}

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    V& velocity = state[Slot::kVelocity];
    const V z = Select(velocity == V(T(0)), w, state[Slot::kMomentum]);
    const V y = w + (z - w) * interpolation;
    velocity = Max(velocity + (g * g - velocity) * one_minus_beta_2, V(kMinVelocity));
    const V step = g * rate / (Sqrt(velocity * correction) + epsilon) + y * decay;
    state[Slot::kMomentum] = z - step;
    w = y + ((z - y) * average_rate - step * step_fraction);
  }
};
