// Adagrad with one accumulator for each row, which sums the row's mean squared gradient.
template <class T>
struct RowwiseAdagrad : Adagrad<T> {
  using Slot = typename Adagrad<T>::Slot;
  static constexpr int kRowSlots = MakeSlotMask(Slot::kAccumulator);

  KO_INLINE explicit RowwiseAdagrad(const RuleInputs& inputs) : Adagrad<T>(inputs) {}

  template <class V, int kSlots>
  KO_INLINE void UpdateRow(V mean_square, State<V, kSlots>& row) const {
    row[Slot::kAccumulator] = row[Slot::kAccumulator] + mean_square;
  }

  template <class V, int kSlots>
  KO_INLINE V GetRowFactor(State<V, kSlots> row) const {
    return this->rate / Sqrt(row[Slot::kAccumulator] + this->epsilon);
  }

  template <class V, int kSlots>
  KO_INLINE void operator()(V g, V& w, State<V, kSlots>& state) const {
    const V row_factor = state[Slot::kAccumulator];
    w = w - g * row_factor;
  }
};
