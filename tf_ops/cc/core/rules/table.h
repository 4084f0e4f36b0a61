// Describes each rule to host code that selects one at run time. Every value comes from the
// declarations in the file of the rule.
#ifndef KERAS_OPT_CORE_RULES_TABLE_H_
#define KERAS_OPT_CORE_RULES_TABLE_H_

#include "core/step/step.h"

namespace keras_opt {

namespace rule_declarations {
// The table reads only constants, so the math functions need no definitions. Sign must be declared
// because rules call it with an explicit template argument.
template <class T, class V>
V Sign(V x);
#include "core/rules/rules.inc"
}  // namespace rule_declarations

struct RuleInfo {
  const char* name;
  const char* argument_names;  // The enumerators, separated by commas.
  const char* slot_names;
  int32_t argument_count;
  int32_t required_slots, optional_slots, unsigned_slots, row_slots;  // Bit i stands for slot i.
  bool has_trust_ratio, is_factored, squares_gradient, outputs_direction;

  constexpr bool supports_slots(int64_t slot_mask) const {
    return (slot_mask & ~optional_slots) == required_slots;
  }
  constexpr bool is_signed(int slot) const { return !(unsigned_slots >> slot & 1); }
};

template <class Rule>
constexpr RuleInfo DescribeRule(const char* name) {
  static_assert(static_cast<int>(Rule::Slot::kCount) <= kMaxSlots);
  return {name,
          Rule::kArgumentNames,
          Rule::kSlotNames,
          static_cast<int32_t>(Rule::Argument::kCount),
          rule_declarations::GetRequiredSlots<Rule>(),
          Rule::kOptionalSlots,
          Rule::kUnsignedSlots,
          Rule::kRowSlots,
          Rule::kHasTrustRatio,
          Rule::kIsFactored,
          Rule::kSquaresGradient,
          Rule::kOutputsDirection};
}

#define KO_DESCRIBE(Rule, file) DescribeRule<rule_declarations::Rule<float>>(#Rule),
inline constexpr RuleInfo kRules[] = {KO_RULES(KO_DESCRIBE)};
#undef KO_DESCRIBE

}  // namespace keras_opt

#endif  // KERAS_OPT_CORE_RULES_TABLE_H_
