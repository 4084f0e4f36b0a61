// Adam with one velocity for each row, which averages the row's mean squared gradient.
template <class T>
struct RowwiseAdam : Adam<T> {
  using Slot = typename Adam<T>::Slot;
  static constexpr int kRowSlots = MakeSlotMask(Slot::kVelocity, Slot::kVelocityHat);

  KO_INLINE explicit RowwiseAdam(const RuleInputs& inputs) : Adam<T>(inputs) {}

  template <class V, int kSlots>
  KO_INLINE void UpdateRow(V mean_square, State<V, kSlots>& row) const {
    this->moments.UpdateVelocity(mean_square, row[Slot::kVelocity]);
    this->UpdateVelocityHat(row);
  }

  template <class V, int kSlots>
  KO_INLINE V GetRowFactor(State<V, kSlots> row) const {
    return this->alpha / this->GetDenominator(row);
  }

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    const V row_factor = state[Slot::kVelocity];
    this->moments.UpdateMomentum(g, state[Slot::kMomentum]);
    w = w - this->GetNumerator(g, state[Slot::kMomentum]) * row_factor;
  }
};
