// Adafactor for matrices. Earlier passes update the moments and the trust ratio, so `state` holds
// the two factors that core/step/factors.h defines. Their product is never formed, because it can
// overflow where the gradient is zero.
template <class T>
struct FactoredAdafactor : AdafactorDefaults {
  KO_SLOTS(kRowVelocity, kColumnVelocity);
  static constexpr bool kIsFactored = true;

  T rate;

  KO_INLINE explicit FactoredAdafactor(const RuleInputs& inputs) : rate(GetRate(inputs)) {}

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    w = w - g * state[Slot::kRowVelocity] * state[Slot::kColumnVelocity] * rate;
  }
};
