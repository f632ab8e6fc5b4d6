#include "transforms/respell.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "models/transformers/live_model.h"
#include "models/transformers/ties.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/parameters.h"
#include "transforms/select.h"
#include "transforms/translate.h"

namespace reshard {
namespace {

using transformers::config_of;
using transformers::live_model_of;
using transformers::LiveModel;

std::map<std::string, Dims> plain_shapes(std::span<const Parameter> parameters) {
  std::map<std::string, Dims> shapes;
  for (const Parameter& one : parameters) {
    if (one.weight) shapes.emplace(plain_name(one.name), one.weight->shape());
  }
  return shapes;
}

void take_parameters(Checkpoint& checkpoint, std::vector<Parameter> parameters) {
  checkpoint.parameters = std::move(parameters);
  checkpoint.origin.has_restored_head = false;
  attach_loose_state(checkpoint.parameters);
  follow_new_names(checkpoint);
}

void require_live(const LiveModel& live) {
  if (!live.spelling.problems.empty()) throw Error(live.spelling.problems[0]);
}

/// Whether the weights are those of save_pretrained, and not the live ones of a job.
bool is_saved_model(const Checkpoint& source) {
  const auto has_weight = [](const Parameter& one) { return one.weight.has_value(); };
  const bool has_state_of_its_own_names = source.optimizer && source.optimizer->has_names &&
                                          std::ranges::all_of(source.parameters, has_weight) &&
                                          !source.optimizer_state().empty();
  return source.origin.format.framework == Framework::kTransformers && !has_state_of_its_own_names;
}

bool is_save_of_job(const Checkpoint* like) {
  return like != nullptr && like->origin.format.framework != Framework::kTransformers &&
         !like->weights().empty() && !has_foreign_names(*like) && !is_adapter(like->weights());
}

/// Returns whether the model is known, so that the job's names could be followed.
bool follow_job(Checkpoint& source, const Checkpoint& job) {
  Settings config = config_of(source, &job);
  if (plain_shapes(source.parameters) == plain_shapes(job.parameters))
    return config.has("model_type");
  if (!config.has("model_type")) config = transformers::config_that_explains(source, job);
  std::optional<LiveModel> own = live_model_of(source, config);
  const std::optional<LiveModel> of_job = live_model_of(job, config);
  if (!own || !of_job) return false;
  require_live(*own);
  attach_loose_state(own->parameters);
  to_files(own->model, own->parameters, of_job->spelling);
  if (plain_shapes(own->parameters) == plain_shapes(source.parameters)) return true;

  std::unordered_map<std::string, std::string> wrapped;
  for (const Parameter& one : job.parameters) wrapped.emplace(plain_name(one.name), one.name);
  for (Parameter& one : own->parameters) {
    if (one.weight && wrapped.contains(one.name)) one.name = wrapped.at(one.name);
  }
  take_parameters(source, std::move(own->parameters));
  source.notes.add(formatted("gave the tensors the names that {} has", job.origin.path));
  return true;
}

void warn_of_absent_tensors(const LiveModel& live, Notes& notes) {
  std::vector<std::string> absent = unknown_ties(live.model);
  for (const std::string_view name : live.model.facts().unsaved) {
    if (find_parameter(live.parameters, name) == nullptr) absent.emplace_back(name);
  }
  if (absent.empty()) return;
  notes.warn(formatted(
      "the live model may have tensors that its files leave out, so that the job must allow a "
      "partial load: {}",
      abridged(absent)));
}

void give_live_names(Checkpoint& source, const Settings& config) {
  if (!config.has("model_type") || is_adapter(source.weights())) return;
  std::optional<LiveModel> live = live_model_of(source, config);
  if (const std::string reason = transformers::why_names_stay(config, live.has_value());
      !live || !reason.empty()) {
    source.notes.add(reason);
    return;
  }
  if (config.has("quantization_config")) {
    if (!live->spelling.is_live())
      source.notes.add("the model is quantized, so its tensors keep the names that they have");
    return;
  }
  require_nothing_lost(source, *live);
  require_live(*live);
  warn_of_absent_tensors(*live, source.notes);
  if (live->spelling.is_live() && plain_shapes(live->parameters) == plain_shapes(source.parameters))
    return;
  take_parameters(source, std::move(live->parameters));
  source.notes.add(formatted("gave the tensors the names and the shapes of a live {}",
                             live->model.facts().name));
}

}  // namespace

bool spell_for_job(Checkpoint& source, const Checkpoint* like, bool was_translated) {
  if (is_save_of_job(like) && !has_foreign_names(source) && follow_job(source, *like)) return true;
  if (!was_translated && !is_saved_model(source)) return false;
  give_live_names(source, config_of(source, like));
  return like != nullptr && !source.side_file("config.json") && like->side_file("config.json");
}

std::optional<Checkpoint> with_live_names(const Checkpoint& checkpoint) {
  std::optional<LiveModel> live = live_model_of(checkpoint, config_of(checkpoint));
  if (!live || (live->spelling.is_live() && live->restored.empty())) return std::nullopt;
  Checkpoint result = checkpoint;
  take_parameters(result, std::move(live->parameters));
  return result;
}

void spell_alike(std::array<Checkpoint, 2>& models) {
  const std::array shapes{plain_shapes(models[0].parameters), plain_shapes(models[1].parameters)};
  if (shapes[0] == shapes[1] || shapes[0].empty() || shapes[1].empty()) return;
  std::array configs{config_of(models[0], &models[1]), config_of(models[1], models.data())};
  if (!configs[0].has("model_type") && !configs[1].has("model_type"))
    configs.fill(transformers::config_that_explains(models[0], models[1]));
  std::array live{live_model_of(models[0], configs[0]), live_model_of(models[1], configs[1])};
  if (!live[0] || !live[1]) return;

  // The files' names tell more, since they name each expert.
  transformers::Spelling common = live[0]->spelling;
  common.merge(live[1]->spelling);
  for (std::optional<LiveModel>& one : live) {
    attach_loose_state(one.value().parameters);
    try {
      to_files(one->model, one->parameters, common);
    } catch (const Error&) {
      return;  // The comparison then lists the tensors that only one side has.
    }
  }
  for (size_t side = 0; side < 2; ++side) {
    std::vector<Parameter>& parameters = live.at(side).value().parameters;
    if (plain_shapes(parameters) != shapes.at(side) ||
        parameters.size() != models.at(side).parameters.size())
      take_parameters(models.at(side), std::move(parameters));
  }
}

Checkpoint add_unloaded_tensors(const Checkpoint& base, const Selection& selection,
                                Checkpoint run) {
  const std::optional<LiveModel> of_base = live_model_of(base, config_of(base, &run));
  if (!of_base || has_foreign_names(run)) return run;
  std::vector<Parameter> unloaded;
  for (const Parameter& one : of_base->parameters) {
    if (one.weight && of_base->model.never_loads(one.name) &&
        !transformers::is_retired_buffer({one.name, *one.weight}))
      unloaded.push_back({.name = one.name, .weight = one.weight});
  }
  if (unloaded.empty()) return run;
  const Checkpoint renamed = select_parameters(
      run, {.strip_prefixes = selection.strip_prefixes, .renamings = selection.renamings});
  const std::optional<LiveModel> own = live_model_of(renamed, config_of(run, &base));
  if (!own) return run;
  const std::map<std::string, Dims> trained = plain_shapes(own->parameters);
  // A run whose own config has more layers than the base's does load those, and has lost them.
  std::erase_if(unloaded, [&](const Parameter& one) {
    return trained.contains(one.name) || !own->model.never_loads(one.name);
  });
  run.notes.list("took from the base what transformers never loads, and so never trains",
                 mapped(unloaded, &Parameter::name));
  for (const Parameter& one : unloaded) run.final_names.insert(one.name);
  append(run.parameters, std::move(unloaded));
  return run;
}

}  // namespace reshard
