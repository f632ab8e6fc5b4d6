#include "models/transformers/model.h"

#include <algorithm>

#include "base/text.h"
#include "models/transformers/patterns.h"

namespace reshard::transformers {
namespace {

/// No real model has more, and a config cannot make the list of them grow without bounds.
constexpr size_t kMostScopes = 64;

std::optional<int64_t> whole_number(Value value) {
  return value.is(Value::Kind::kInteger) && value.integer() >= 0 ? std::optional(value.integer())
                                                                 : std::nullopt;
}

/// `chosen_type` is the model_type in the submodel's section of the config.
std::optional<ClassFacts> facts_of(const Submodel& submodel, Value chosen_type) {
  const bool is_replaced = !submodel.role.empty() && chosen_type.is(Value::Kind::kString) &&
                           chosen_type.text() != submodel.model_type;
  for (ClassFacts& facts : classes_of(is_replaced ? chosen_type.text() : submodel.model_type)) {
    if (is_replaced ? std::ranges::count(facts.roles, submodel.role) > 0
                    : facts.name == submodel.class_name)
      return std::move(facts);
  }
  return std::nullopt;
}

}  // namespace

Value setting_at(Value config, std::string_view path) {
  for (const std::string& key : split(path, '.')) config = config.get(key);
  return config;
}

std::optional<std::string_view> Scope::inner(std::string_view name) const {
  if (name.empty() || !name.starts_with(prefix)) return std::nullopt;
  return name.substr(prefix.size());
}

Model::Model(ClassFacts facts, Settings config, std::string where)
    : config_(std::move(config)), where_(std::move(where)) {
  add_scope({.facts = std::move(facts)});
}

void Model::add_scope(Scope scope) {
  if (scopes_.size() == kMostScopes) return;
  scopes_.push_back(scope);
  for (const Submodel& submodel : scope.facts.submodels) {
    const Value type = setting_at(config_.document().root,
                                  formatted("{}{}model_type", scope.section, submodel.section));
    if (std::optional<ClassFacts> facts = facts_of(submodel, type)) {
      add_scope({std::move(*facts), formatted("{}{}.", scope.prefix, submodel.path),
                 formatted("{}{}", scope.section, submodel.section)});
    }
  }
}

Value Model::setting(const Scope& scope, std::string_view path) const {
  constexpr std::string_view kText = "text_config.";
  const std::string whole = formatted("{}{}", scope.section, path);
  // Older configs of some multimodal models have the language model's settings at their top.
  const bool is_flat = whole.starts_with(kText) && !config_.has("text_config");
  return setting_at(config_.document().root,
                    std::string_view(whole).substr(is_flat ? kText.size() : 0));
}

std::optional<int64_t> Model::number(const Scope& scope, std::string_view path) const {
  return whole_number(setting(scope, path));
}

std::optional<int64_t> Model::length_of(const Scope& scope, const CountedList& list,
                                        std::span<const std::string_view> numbers) const {
  for (const std::string_view path : list.settings) {
    const Value value = setting(scope, path);
    if (value.is_none()) continue;
    if (list.how == "count" || list.how == "rows") return whole_number(value);
    if (!value.is_sequence()) return std::nullopt;
    if (list.how == "length") return std::ssize(value.items());
    const int64_t stage = parse_count(numbers[0]).value_or(INT64_MAX);
    return stage < std::ssize(value.items()) ? whole_number(value.at(stage)) : std::nullopt;
  }
  // transformers 4 saves a submodel's section without the settings that have their defaults.
  const bool is_own_section =
      !scope.section.empty() &&
      setting_at(config_.document().root, scope.section + "model_type").is(Value::Kind::kString);
  return is_own_section ? list.fallback : std::nullopt;
}

bool Model::outlines(std::string_view name) const {
  return std::ranges::any_of(facts().outline, std::bind_front(is_within, name));
}

std::optional<Model::Member> Model::member_with(std::string_view name) const {
  std::optional<Member> member;
  for (const Scope& scope : scopes_) {
    for (const CountedList& list : scope.facts.lists) {
      const auto match = match_start(formatted("{}.#", list.path), scope.inner(name).value_or(""));
      const auto length = match ? length_of(scope, list, match->numbers) : std::nullopt;
      if (!match || !length) continue;
      member = {std::string(name.substr(0, name.size() - match->rest.size())),
                parse_count(match->numbers.back()).value_or(INT64_MAX) < *length};
      if (!member->exists) return member;
    }
  }
  return member;
}

bool Model::is_beyond_lists(std::string_view name) const {
  return !member_with(name).value_or(Member()).exists;
}

bool Model::never_loads(const std::string& name) const {
  return is_beyond_lists(name) || ignores(name);
}

bool Model::ignores(const std::string& name) const {
  if (facts().ignored.empty()) return false;
  const Member member = member_with(name).value_or(Member());
  return std::ranges::any_of(facts().ignored, [&](std::string_view pattern) {
    // A pattern for a whole layer means the one after the last, in a model of one size.
    const std::string glob(pattern);
    return matches_glob(glob, "." + name) &&
           (member.path.empty() || !member.exists ||
            !contains(glob, member.path.substr(member.path.rfind('.'))) ||
            !matches_glob(glob, formatted(".{}.", member.path)));
  });
}

}  // namespace reshard::transformers
