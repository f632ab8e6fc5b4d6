#include "models/transformers/ties.h"

#include <algorithm>
#include <unordered_map>

#include "engine/read/replicas.h"
#include "models/transformers/patterns.h"

namespace reshard::transformers {
namespace {

struct Tie {
  std::string second;
  std::string saved;
  /// The section of the config that could undo the tie, if any can without other effects.
  std::optional<std::string> section;
};

bool are_tied(const Model& model, const Scope& scope, const TiedWeights& ties) {
  const auto flag_in = [&](std::string_view inner) {
    return model.setting(scope, formatted("{}{}tie_word_embeddings", ties.section, inner));
  };
  return ties.is_always || (flag_in("").is_none() ? ties.is_default : is_truthy(flag_in(""))) ||
         (ties.is_inherited && is_truthy(flag_in("text_config.")));
}

/// The numbers that fill the two patterns of a tie, for each layer that has one of its names.
std::set<Texts> layers_with(const Scope& scope, std::string_view second, std::string_view saved,
                            std::span<const Parameter> parameters) {
  std::set<Texts> layers;
  if (second.find('#') == std::string_view::npos) layers.emplace();
  for (size_t i = 0; i < parameters.size() && !layers.contains({}); ++i) {
    const std::string_view name = scope.inner(parameters[i].name).value_or("");
    for (const std::string_view pattern : {second, saved}) {
      if (const auto match = match_whole(pattern, name)) layers.insert(match->numbers);
    }
  }
  return layers;
}

/// The ties that the config makes, as far as the parameters have one of their names. Those of a
/// submodel come before those of the model that holds it.
std::vector<Tie> ties_of(const Model& model, std::span<const Parameter> parameters) {
  std::vector<Tie> found;
  for (auto scope = model.scopes().rbegin(); scope != model.scopes().rend(); ++scope) {
    for (const TiedWeights& ties : scope->facts.ties) {
      if (!are_tied(model, *scope, ties)) continue;
      const std::string section = formatted("{}{}", scope->section, ties.section);
      for (const auto& [second, saved] : ties.pairs) {
        for (const Texts& numbers : layers_with(*scope, second, saved, parameters)) {
          found.push_back(
              {scope->prefix + filled(second, numbers), scope->prefix + filled(saved, numbers),
               ties.is_always || ties.changes_output ? std::nullopt : std::optional(section)});
        }
      }
    }
  }
  return found;
}

std::unordered_map<std::string, Tensor> weights_by_name(std::span<const Parameter> parameters) {
  std::unordered_map<std::string, Tensor> weights;
  for (const Parameter& one : parameters) {
    if (one.weight) weights.emplace(one.name, *one.weight);
  }
  return weights;
}

}  // namespace

std::vector<std::string> restore_ties(const Model& model, std::vector<Parameter>& parameters) {
  const std::vector<Tie> ties = ties_of(model, parameters);
  if (ties.empty()) return {};
  auto weights = weights_by_name(parameters);
  std::vector<std::string> added;
  const auto add = [&](const std::string& name, const Tensor& weight) {
    if (model.is_beyond_lists(name) || !weights.emplace(name, weight).second) return;
    parameters.push_back({.name = name, .weight = weight});
    added.push_back(name);
  };

  // Some tools keep another name than save_pretrained does.
  std::map<std::string, std::vector<Tensor>> stand_ins;
  for (const Tie& tie : ties) {
    if (!weights.contains(tie.saved) && weights.contains(tie.second))
      stand_ins[tie.saved].push_back(weights.at(tie.second));
  }
  for (const auto& [saved, copies] : stand_ins) {
    if (std::ranges::all_of(copies, std::bind_front(are_identical, copies[0])))
      add(saved, copies[0]);
  }
  for (const Tie& tie : ties) {
    if (weights.contains(tie.saved)) add(tie.second, Tensor(weights.at(tie.saved)));
  }
  return added;
}

DroppedTies drop_ties(const Model& model, std::vector<Parameter>& parameters) {
  std::vector<Tie> ties = ties_of(model, parameters);
  const auto weights = weights_by_name(parameters);
  DroppedTies result;
  std::erase_if(ties, [&](const Tie& tie) {
    if (!weights.contains(tie.second) || !weights.contains(tie.saved)) return true;
    if (are_identical(weights.at(tie.second), weights.at(tie.saved))) return false;
    if (tie.section) result.untied.try_emplace(*tie.section, tie.second, tie.saved);
    return true;
  });

  std::unordered_map<std::string, std::string> stands_for;
  for (const Tie& tie : ties) {
    if (tie.section && result.untied.contains(*tie.section)) continue;
    std::string kept = tie.saved;
    while (stands_for.contains(kept)) kept = stands_for.at(kept);
    if (kept != tie.second && stands_for.emplace(tie.second, kept).second)
      result.dropped.emplace_back(tie.second, kept);
  }
  std::erase_if(parameters, [&](const Parameter& one) { return stands_for.contains(one.name); });
  return result;
}

std::vector<std::string> unknown_ties(const Model& model) {
  std::vector<std::string> patterns;
  for (const Scope& scope : model.scopes()) {
    for (const TiedWeights& ties : scope.facts.ties) {
      if (!ties.unknown.empty() && are_tied(model, scope, ties))
        patterns.push_back(formatted("{}{}", scope.prefix, ties.unknown));
    }
  }
  return patterns;
}

}  // namespace reshard::transformers
