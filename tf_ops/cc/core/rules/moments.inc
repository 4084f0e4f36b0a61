// Updates the first and second moment estimates of Adam, Nadam and Lamb.
template <class T>
struct Moments {
  T one_minus_beta_1, one_minus_beta_2;

  KO_INLINE Moments(double beta_1, double beta_2)
      : one_minus_beta_1(1 - beta_1), one_minus_beta_2(1 - beta_2) {}

  template <class V>
  KO_INLINE void Update(V g, V& momentum, V& velocity) const {
    UpdateMomentum(g, momentum);
    UpdateVelocity(g * g, velocity);
  }

  template <class V>
  KO_INLINE void UpdateMomentum(V g, V& momentum) const {
    momentum = momentum + (g - momentum) * one_minus_beta_1;
  }

  template <class V>
  KO_INLINE void UpdateVelocity(V square, V& velocity) const {
    velocity = velocity + (square - velocity) * one_minus_beta_2;
  }
};
