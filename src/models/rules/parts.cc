#include "models/rules/parts.h"

#include "base/text.h"

namespace reshard {
namespace {

Globs with_leaves(const Globs& modules, std::initializer_list<std::string_view> leaves) {
  Globs names;
  for (const std::string& module : modules) {
    for (const std::string_view leaf : leaves) names.push_back(formatted("{}.{}", module, leaf));
  }
  return names;
}

}  // namespace

Rule vocabulary(Globs names) { return {std::move(names), {.axis = 0}, /*is_vocabulary=*/true}; }

Rule replicated(Globs names) { return {std::move(names), {}}; }

Rule columns(const Globs& modules, size_t sections) {
  return {with_leaves(modules, {"weight", "bias"}), {0, Dims(sections, 1)}};
}

void add_rows(Rules& rules, const Globs& modules) {
  rules.push_back({with_leaves(modules, {"weight"}), {.axis = 1}});
  rules.push_back(replicated(with_leaves(modules, {"bias"})));
}

bool has_name(std::span<const Parameter> parameters, const std::string& glob) {
  return std::ranges::any_of(parameters,
                             [&](const Parameter& one) { return matches_glob(glob, one.name); });
}

}  // namespace reshard
