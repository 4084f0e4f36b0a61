// The types and macros with which a rule declares and accesses its operands.

// Declares the enum `Argument`, in the order in which `scalars` holds the arguments of the rule.
#define KO_ARGUMENTS(...)                      \
  enum class Argument { __VA_ARGS__, kCount }; \
  static constexpr const char* kArgumentNames = #__VA_ARGS__

// Declares the enum `Slot`, in the order in which the ops take the state variables of the rule.
#define KO_SLOTS(...)                      \
  enum class Slot { __VA_ARGS__, kCount }; \
  static constexpr const char* kSlotNames = #__VA_ARGS__

// The element count of a weight, and the norms from which its trust ratio is computed.
struct TrustRatioNorms {
  int64_t size;
  double weight, direction;
};

// The default properties of a rule. A rule redeclares those that differ.
struct RuleDefaults {
  // The mask of the slots that may be absent.
  static constexpr int kOptionalSlots = 0;
  // The mask of the slots that are never negative. Their int8 format has no sign bit.
  static constexpr int kUnsignedSlots = 0;
  // Whether the learning rate is scaled by a ratio of norms. Such a rule defines ComputeDirection.
  static constexpr bool kHasTrustRatio = false;
  // Whether the rule's result goes to Entry::direction, and the weight is not written.
  static constexpr bool kOutputsDirection = false;
  // Whether the two slots have a value for each row and column. See core/step/factors.h.
  static constexpr bool kIsFactored = false;
  // The mask of the slots that have one value for each row. Such a rule defines UpdateRow and
  // GetRowFactor. Its call operator receives that factor in the first of these slots.
  static constexpr int kRowSlots = 0;
  // Whether a gradient overflows in the rule if its square does.
  static constexpr bool kSquaresGradient = true;

  // Computes the arguments that depend on `update_number`, which counts from 1, such as bias
  // corrections. `state` is a scalar that the optimizer keeps for the rule between updates.
  KO_INLINE static void DeriveArguments(RuleArguments, double /*update_number*/,
                                        double& /*state*/) {}

  KO_INLINE static double ComputeTrustRatio(const RuleInputs&, TrustRatioNorms norms) {
    return norms.weight > 0 && norms.direction > 0 ? norms.weight / norms.direction : 1;
  }
};

template <class... Slots>
KO_INLINE constexpr int MakeSlotMask(Slots... slots) {
  return ((1 << static_cast<int>(slots)) | ...);
}

template <class Rule>
KO_INLINE constexpr int GetRequiredSlots() {
  return (MakeSlotMask(Rule::Slot::kCount) - 1) & ~Rule::kOptionalSlots;
}

// The slot values of the elements that a rule updates. `kSlots` is the mask of the slots that are
// present. It is a compile-time constant so that `has` adds no branch to a loop.
template <class V, int kSlots>
struct State {
  V values[kMaxSlots];

  template <class Slot>
  KO_INLINE static constexpr bool has(Slot slot) {
    return kSlots >> static_cast<int>(slot) & 1;
  }
  template <class Slot>
  KO_INLINE V& operator[](Slot slot) {
    return values[static_cast<int>(slot)];
  }
};

// Returns `epsilon`, or the smallest normal T in place of one that is zero in T. So a zero gradient
// never divides 0 by 0.
template <class T>
KO_INLINE T GetNonzeroEpsilon(double epsilon) {
  const double min_normal = sizeof(T) == 8 ? 0x1p-1022 : 0x1p-126;
  return fabs(epsilon) < min_normal ? min_normal : epsilon;
}

// The same for an epsilon that is added to a square root. Its replacement is the root of the
// smallest normal T, which bounds the step of a gradient whose square underflows.
template <class T>
KO_INLINE T GetNonzeroRootEpsilon(double epsilon) {
  const double min_root = sizeof(T) == 8 ? 0x1p-511 : 0x1p-63;
  return fabs(epsilon) < min_root * min_root ? min_root : epsilon;
}
