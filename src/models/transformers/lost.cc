#include <algorithm>

#include "base/text.h"
#include "models/transformers/live_model.h"
#include "models/transformers/patterns.h"

namespace reshard::transformers {
namespace {

/// Whether the table ties some members of a list by their numbers. A longer list may have further
/// members that are tied, and so rightly absent from the files.
bool has_tied_members(const Model& model, const Scope& list_scope, const CountedList& list) {
  const std::string path = formatted("{}{}", list_scope.prefix, list.path);
  for (const Scope& scope : model.scopes()) {
    for (const TiedWeights& ties : scope.facts.ties) {
      for (const auto& [second, saved] : ties.pairs) {
        if (match_start(path + ".#", formatted("{}{}", scope.prefix, second))) return true;
      }
    }
  }
  return false;
}

/// Whether a scope has tensors that the class knows, but none in any list.
bool lacks_all_layers(const Scope& scope, std::span<const Parameter> parameters) {
  bool has_known_tensor = false;
  for (const Parameter& one : parameters) {
    const std::string_view name = scope.inner(one.name).value_or("");
    if (contains(without_numbers(name), ".#.")) return false;
    has_known_tensor |= std::ranges::any_of(scope.facts.outline, std::bind_front(is_within, name));
  }
  return has_known_tensor;
}

void find_short_stacks(const LiveModel& live, const Scope& scope, const CountedList& list,
                       std::vector<std::string>& lines) {
  const std::optional<int64_t> wanted = live.model.length_of(scope, list, {});
  for (const Parameter& one : live.parameters) {
    if (!wanted || !one.weight || one.weight->rank() != 3 || one.weight->shape()[0] >= *wanted ||
        !match_whole(list.path, scope.inner(one.name).value_or("")))
      continue;
    lines.push_back(
        formatted("'{}' has {} of {} experts", one.name, one.weight->shape()[0], *wanted));
  }
}

/// A layer with a router has experts beside it.
void find_idle_routers(const LiveModel& live, const Scope& scope, const CountedList& list,
                       std::vector<std::string>& lines) {
  const size_t end = list.path.find(".experts");
  if (end == std::string_view::npos) return;
  std::map<std::string, bool> lacks_experts;
  for (const Parameter& one : live.parameters) {
    const auto match = match_start(list.path.substr(0, end), scope.inner(one.name).value_or(""));
    if (!match) continue;
    const std::string block = one.name.substr(0, one.name.size() - match->rest.size());
    if (match->rest.starts_with(".experts.")) lacks_experts[block] = false;
    if (match->rest.starts_with(".gate.") || match->rest.starts_with(".router."))
      lacks_experts.emplace(block, true);
  }
  for (const auto& [block, is_lacking] : lacks_experts) {
    const std::string line = formatted("'{}.experts' is missing", block);
    if (is_lacking && std::ranges::count(lines, line) == 0) lines.push_back(line);
  }
}

void find_lost_members(const LiveModel& live, const Scope& scope, const CountedList& list,
                       std::vector<std::string>& lines) {
  // Each layer may have a list of its own, which the numbers in its path tell apart.
  std::map<Texts, std::set<int64_t>> members;
  const std::string pattern = formatted("{}.#", list.path);
  for (const Parameter& one : live.parameters) {
    std::optional<Match> match = match_start(pattern, scope.inner(one.name).value_or(""));
    if (!match) continue;
    const int64_t position = parse_count(match->numbers.back()).value_or(INT64_MAX);
    match->numbers.pop_back();
    members[match->numbers].insert(position);
  }
  // A model may do without other lists, but not without its layers.
  const bool is_of_layers = std::ranges::count(list.settings, "num_hidden_layers") > 0;
  if (members.empty() && is_of_layers && !contains(list.path, "#") &&
      lacks_all_layers(scope, live.parameters))
    members[{}];

  for (const auto& [numbers, present] : members) {
    const int64_t length = live.model.length_of(scope, list, numbers)
                               .value_or(is_of_layers && !present.empty() ? *present.rbegin() : 0);
    const std::string path = scope.prefix + filled(list.path, numbers);
    int64_t next = 0;
    const auto report_up_to = [&](int64_t end) {
      if (end == next + 1) lines.push_back(formatted("'{}.{}' is missing", path, next));
      if (end > next + 1)
        lines.push_back(formatted("'{0}.{1}' to '{0}.{2}' are missing", path, next, end - 1));
    };
    for (const int64_t position : present) {
      if (position >= length) break;
      report_up_to(position);
      next = position + 1;
    }
    report_up_to(length);
  }
}

std::optional<Error> lost_tensors_in(const LiveModel& live) {
  std::vector<std::string> lines;
  for (const Error& problem : live.spelling.problems) {
    if (problem.kind() == ErrorKind::kDamaged) return problem;
  }
  for (const Scope& scope : live.model.scopes()) {
    for (const CountedList& list : scope.facts.lists) {
      // Quantized experts keep the names that they have in files.
      if (!live.model.config().has("quantization_config"))
        find_idle_routers(live, scope, list, lines);
      if (list.how == "rows") {
        // Quantized experts may be packed in any shape.
        if (!live.model.config().has("quantization_config"))
          find_short_stacks(live, scope, list, lines);
      } else if (!has_tied_members(live.model, scope, list)) {
        find_lost_members(live, scope, list, lines);
      }
    }
  }
  if (lines.empty()) return std::nullopt;
  return damaged("{}: it lacks parts of the {} that {} describes:", live.model.where(),
                 live.model.facts().name, live.model.config().where())
      .with_details(lines)
      .with_hint(
          "restore the lost files; if the model was made smaller on purpose, correct its config");
}

}  // namespace

void require_nothing_lost(const Checkpoint& checkpoint, const LiveModel& live) {
  std::optional<LiveModel> unfiltered;
  if (!checkpoint.left_out.empty()) {
    Checkpoint whole{.parameters = checkpoint.parameters, .origin = checkpoint.origin};
    for (const auto& [name, tensor] : checkpoint.left_out)
      whole.parameters.push_back({.name = name, .weight = tensor});
    unfiltered = live_model_of(whole, live.model.config());
  }
  if (const std::optional<Error> lost = lost_tensors_in(unfiltered ? *unfiltered : live))
    throw Error(*lost);
}

void require_no_further_layers(const Checkpoint& checkpoint, const LiveModel& live) {
  // Published files often have a layer for predicting further tokens, which only servers load.
  const Settings& config = live.model.config();
  const auto predicts_more = [](const Settings& section) {
    return std::ranges::any_of(section.document().root.fields(), [](const Pair& setting) {
      return (contains(setting.key.text(), "nextn") || contains(setting.key.text(), "mtp")) &&
             is_truthy(setting.value);
    });
  };
  if (checkpoint.origin.format.framework == Framework::kTransformers || predicts_more(config) ||
      predicts_more(config.section("text_config")))
    return;
  for (const Parameter& one : live.parameters) {
    if (!live.model.is_beyond_lists(one.name) || live.model.ignores(one.name)) continue;
    throw damaged("{}: it has '{}', for which the {} that {} describes has no place",
                  live.model.where(), one.name, live.model.facts().name, config.where())
        .with_hint(message("give the run its own config.json, or leave such tensors out with {}",
                           option::kExclude));
  }
}

}  // namespace reshard::transformers
