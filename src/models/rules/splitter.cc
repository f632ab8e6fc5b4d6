#include "models/rules/splitter.h"

#include <numeric>

#include "base/text.h"
#include "models/rules/builtin.h"
#include "state/parameters.h"

namespace reshard {

void DegreeCheck::must_divide(int64_t count, const Message& what) {
  common_divisor_ = std::gcd(common_divisor_, count);
  if (count % degree_ != 0 && first_misfit_.empty()) first_misfit_ = what;
}

void DegreeCheck::must_divide_or_be_multiple_of(int64_t count, const Message& what) {
  divided_or_multiplied_ = count;
  if (count % degree_ != 0 && degree_ % count != 0 && first_misfit_.empty()) first_misfit_ = what;
}

void DegreeCheck::finish(std::string_view where) const {
  if (first_misfit_.empty()) return;
  constexpr int64_t kLargestListed = 1024;
  std::vector<std::string> possible;
  for (int64_t degree = 1; degree <= std::min(common_divisor_, kLargestListed); ++degree) {
    if (common_divisor_ % degree == 0 &&
        (divided_or_multiplied_ % degree == 0 || degree % divided_or_multiplied_ == 0)) {
      possible.push_back(std::to_string(degree));
    }
  }
  throw usage_error("{}: {} does not divide {}", where, option_(degree_), first_misfit_)
      .with_hint(message("{} can be {}", option_, join(possible, ", ")));
}

void require_joinable(const Checkpoint& model, std::span<const Rule> when_read) {
  const Splitter splitter(model);
  for (const Parameter& parameter : model.parameters) {
    const Rule* rule = splitter.rule_for(parameter);
    if (rule == nullptr || !rule->cut.axis || find_rule(when_read, parameter.name) != nullptr)
      continue;
    throw ambiguous(
        "{}: the output would not show how '{}' is cut, so it could not be joined again",
        model.origin.path, parameter.name)
        .with_hint(message(
            "pass {} with what `inspect` gives with {}, and keep that file for reading the output",
            option::kRules, option::kWithRules(true)));
  }
}

Splitter::Splitter(const Checkpoint& checkpoint)
    : rules_(rules_for(checkpoint, checkpoint.parameters)),
      where_(checkpoint.origin.path.string()),
      was_cut_(checkpoint.origin.was_joined_by_rules) {}

const Rule* Splitter::rule_for(const Parameter& parameter) const {
  return find_rule(rules_, parameter.name);
}

void Splitter::check(const Parameter& parameter, int64_t parts, DegreeCheck& degree) const {
  const Dims& shape = shape_of(parameter);
  if (parts == 1 || shape.empty()) return;
  if (const Rule* rule = rule_for(parameter)) {
    degree.must_divide(reading(formatted("{}: '{}'", where_, parameter.name),
                               [&] { return rule->cut.most_parts(shape); }),
                       formatted("'{}' of shape {}", parameter.name, to_string(shape)));
  } else if (!was_cut_) {
    throw ambiguous("{}: no rule says how to cut '{}'", where_, parameter.name)
        .with_hint(message("pass {} with a file, starting from what `inspect` gives with {}",
                           option::kRules, option::kWithRules(true)));
  }
}

Parameter Splitter::share_of(const Parameter& parameter, int64_t part, int64_t parts) {
  const Rule* rule = rule_for(parameter);
  if (rule == nullptr || shape_of(parameter).empty()) return parameter;
  return transformed(parameter, [&](const Tensor& whole) {
    return shares_
        .emplace(std::tuple(whole.identity(), rule, part, parts),
                 rule->cut.part_of(whole, part, parts))
        .first->second;
  });
}

}  // namespace reshard
