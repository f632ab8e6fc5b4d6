#include "formats/hf/weights.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "engine/read/replicas.h"
#include "formats/hf/like.h"
#include "models/transformers/ties.h"
#include "state/parameters.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

using transformers::live_model_of;
using transformers::LiveModel;
using transformers::Spelling;

void untie(ModelConfig& config, std::string_view section, std::string_view head,
           std::string_view embedding, Notes& notes) {
  config.untie(section);
  notes.warn(
      formatted("config.json ties '{}' to '{}', but they differ: kept both, and set "
                "tie_word_embeddings to false",
                head, embedding));
}

/// In a model that the table lacks, only the usual names of a head and an embedding are known.
void drop_usual_head(std::vector<NamedTensor>& weights, ModelConfig& config, Notes& notes) {
  const auto head = std::ranges::find_if(weights, is_head, &NamedTensor::name);
  if (head == weights.end() ||
      std::ranges::count_if(weights, is_input_embedding, &NamedTensor::name) != 1)
    return;
  const NamedTensor embedding =
      *std::ranges::find_if(weights, is_input_embedding, &NamedTensor::name);
  if (!are_identical(head->tensor, embedding.tensor))
    return untie(config, "", head->name, embedding.name, notes);
  notes.add(formatted("left out '{}', which config.json ties to '{}'", head->name, embedding.name));
  weights.erase(head);
}

std::vector<NamedTensor> under_own_names(const Checkpoint& run, ModelConfig* config,
                                         const Checkpoint* base, Notes& notes) {
  std::vector<NamedTensor> weights = run.weights();
  const bool is_tied = config != nullptr && ties_head(config->root());
  if (is_tied) drop_usual_head(weights, *config, notes);
  if (base != nullptr) fit_unknown_model_to_base(weights, *base, is_tied, config, notes);
  return weights;
}

/// A run often has the config of the model that it started from, whose head was another.
void describe_head(const LiveModel& live, ModelConfig& config, Notes& notes) {
  const transformers::ClassFacts& facts = live.model.facts();
  const std::string_view stated = transformers::stated_class(live.model.config());
  if (live.is_certain && stated != facts.name && !live.is_of_own_class) {
    config.set_class(facts.name);
    notes.add(
        formatted("set architectures in config.json to {}, whose tensors these are", facts.name));
  }
  for (const std::string_view name : live.is_certain ? facts.labels : transformers::Texts()) {
    const Parameter* scores = find_parameter(live.parameters, name);
    if (scores == nullptr || shape_of(*scores).empty() || scores->weight->numel() == 0 ||
        !config.set_labels(shape_of(*scores)[0]))
      continue;
    notes.add(formatted("gave config.json {}, as '{}' has", counted(shape_of(*scores)[0], "label"),
                        name));
    break;
  }
}

void drop_unsaved(LiveModel& live, ModelConfig* config, Notes& notes) {
  const auto [dropped, untied] = drop_ties(live.model, live.parameters);
  for (const auto& [section, names] : untied) {
    if (config != nullptr) untie(*config, section, names.first, names.second, notes);
  }
  std::vector<std::string> second_names;
  for (const auto& [second, saved] : dropped) {
    if (std::ranges::count(live.restored, saved) > 0)
      notes.add(formatted("wrote the tied {} as '{}'", second, saved));
    second_names.push_back(second);
  }
  if (dropped.size() == 1) {
    notes.add(formatted("left out '{}', which config.json ties to '{}'", dropped[0].first,
                        dropped[0].second));
  } else {
    notes.list("left out the second names of weights that config.json ties", second_names);
  }

  std::vector<std::string> computed;
  for (const std::string_view name : live.model.facts().unsaved) {
    if (std::erase_if(live.parameters, [&](const Parameter& one) { return one.name == name; }) > 0)
      computed.emplace_back(name);
  }
  notes.list("left out what the model computes when it is loaded", computed);
}

/// Some of a base's tensors may have no known live form. The run's are then compared in the base's.
LiveModel with_same_tensors_as(const LiveModel& base, LiveModel run) {
  if (base.spelling.problems.empty() || !run.spelling.problems.empty()) return run;
  to_files(run.model, run.parameters, base.spelling);
  to_live(run.model, run.parameters);
  return run;
}

void require_distinct_names(const LiveModel& live) {
  std::unordered_set<std::string_view> names;
  for (const Parameter& one : live.parameters) {
    if (names.insert(one.name).second) continue;
    throw ambiguous(
        "{}: names collide: it has '{}' both under its live name and under that in files",
        live.model.where(), one.name)
        .with_hint(message("leave one out with {}", option::kExclude));
  }
}

/// The base's spelling, or else that of save_pretrained. What a source has as in files stays so.
Spelling spelling_to_write(const LiveModel& own, const std::optional<LiveModel>& base) {
  Spelling spelling = own.spelling.without_live_rules();
  if (!base) return spelling;
  const bool stays_bare = spelling.is_as_in_files(Spelling::kWithoutBasePrefix) &&
                          (base->spelling.is_as_in_files(Spelling::kWithoutBasePrefix) ||
                           base->model.facts().base.empty());
  spelling = base->spelling;
  spelling.set(Spelling::kWithoutBasePrefix, stays_bare);
  return spelling;
}

}  // namespace

std::vector<NamedTensor> saved_weights(const Checkpoint& run, ModelConfig* config,
                                       const Checkpoint* base, Notes& notes) {
  Settings settings = config != nullptr ? config->settings() : Settings({}, "config.json");
  if (config == nullptr && base != nullptr)
    settings = transformers::config_that_explains(run, *base);
  std::optional<LiveModel> own = live_model_of(run, settings);
  std::optional<LiveModel> of_base;
  if (own && base != nullptr) {
    const Settings base_config = transformers::config_of(*base);
    of_base = live_model_of(*base, base_config.has("model_type") ? base_config : settings);
  }
  // Only a base that is spelled otherwise can show that a model with remote code ran without it.
  const bool follows_table = own && (base == nullptr || of_base) &&
                             (!transformers::has_remote_code(settings) ||
                              (of_base && own->spelling.is_live() && !of_base->spelling.is_live()));
  if (!follows_table || !own) {
    if (settings.has("model_type") && (!own || transformers::has_remote_code(settings)))
      notes.add(transformers::why_names_stay(settings, own.has_value()));
    return under_own_names(run, config, base, notes);
  }

  if (of_base) fit_to_base(with_same_tensors_as(*of_base, *own), *of_base, config, notes);
  require_nothing_lost(run, *own);
  if (!of_base) require_no_further_layers(run, *own);
  if (config != nullptr) describe_head(*own, *config, notes);
  drop_unsaved(*own, config, notes);
  const auto live_names = mapped(own->parameters, &Parameter::name);
  const auto kept = to_files(own->model, own->parameters, spelling_to_write(*own, of_base));
  if (!kept.empty())
    notes.warn(
        formatted("these are quantized and keep their live shapes, which vLLM may not load: {}",
                  abridged(kept)));
  require_distinct_names(*own);
  if (own->spelling.is_live() && live_names != mapped(own->parameters, &Parameter::name)) {
    notes.add(formatted("gave the tensors the names and the shapes that {}",
                        of_base ? "the base has" : "save_pretrained gives them"));
  }
  return Checkpoint{.parameters = std::move(own->parameters)}.weights();
}

}  // namespace reshard
