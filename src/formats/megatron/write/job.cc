#include "formats/megatron/write/job.h"

#include <map>

#include "base/text.h"
#include "containers/pickle/pickle.h"
#include "engine/read/gather.h"
#include "formats/megatron/common_state.h"
#include "formats/megatron/optimizer.h"
#include "models/megatron/args.h"
#include "state/adam.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"
#include "state/training_tree.h"

namespace reshard {
namespace {

constexpr std::string_view kGroupSlot = "group";
constexpr std::string_view kSchedulerKey = "opt_param_scheduler";

std::vector<std::string> local_names(std::span<const Parameter> parameters) {
  auto copies =
      mapped(parameters, [](const Parameter& one) { return Parameter{.name = one.name}; });
  spell_as_local(copies);
  return mapped(copies, &Parameter::name);
}

/// For each of the model's parameters, the position of the same one in the job, if that has it.
std::vector<std::optional<size_t>> positions_in(const Checkpoint& job, const Checkpoint& model) {
  std::map<std::string, size_t> positions;
  for (std::string& name : local_names(job.parameters))
    positions.emplace(std::move(name), positions.size());
  return mapped(local_names(model.parameters), [&](const std::string& name) {
    return positions.contains(name) ? std::optional(positions.at(name)) : std::nullopt;
  });
}

std::vector<std::string> weights_only_in(const Checkpoint& job, const Checkpoint& model) {
  std::vector<std::string> names = mapped(job.parameters, &Parameter::name);
  for (const std::optional<size_t> position : positions_in(job, model)) {
    if (position) names[*position].clear();
  }
  std::erase(names, "");
  return names;
}

Error cannot_join(const Checkpoint& model, std::string_view reason) {
  return unsupported("{}: the optimizer's state cannot be carried, since {}", model.origin.path,
                     reason)
      .with_hint(message("pass {}", option::kOptimizer(false)));
}

/// Megatron counts the steps of all parameters together.
int64_t common_step(const Checkpoint& model) {
  std::map<const void*, double> known;
  const Parameter* first = nullptr;
  double step = 0;
  for (const Parameter& parameter : model.parameters) {
    const std::optional<Tensor> own = find_slot(parameter, "step");
    if (!own) continue;
    const auto [count, is_new] = known.try_emplace(own->identity());
    if (is_new) count->second = read_numbers(*own).at(0);
    if (first == nullptr) std::tie(first, step) = std::pair(&parameter, count->second);
    if (count->second != step) {
      throw cannot_join(model,
                        formatted("'{}' has had {} steps and '{}' {}, and Megatron has one count",
                                  first->name, step, parameter.name, count->second));
    }
  }
  const bool is_count = step >= 1 && step <= INT32_MAX;
  if (!is_count) throw cannot_join(model, "it does not count its steps");
  return static_cast<int64_t>(step);
}

/// Gives a parameter the precision and the kinds of state that `twin` has in the job.
void fit_state(const Parameter& twin, const Checkpoint& model, Parameter& own) {
  const Tensor exact = own.master.value_or(own.weight.value());
  const DType dtype = twin.weight.value().dtype();
  if (own.weight->dtype() != dtype || twin.master) own.weight = exact.cast(dtype);
  own.master = twin.master ? std::optional(exact.cast(DType::kFloat32)) : std::nullopt;
  std::erase_if(own.slots, [](const NamedTensor& slot) { return slot.name == kGroupSlot; });
  if (twin.optimizer_name.empty() != own.slots.empty()) {
    throw cannot_join(
        model, formatted("only {} trains '{}'", own.slots.empty() ? "the new job" : "the source",
                         twin.name));
  }
  for (NamedTensor& slot : own.slots) {
    if (!is_one_of(slot.name, {"step", "exp_avg", "exp_avg_sq"}))
      throw cannot_join(model, formatted("Megatron's Adam has no {}", slot.name));
    slot.tensor = slot.tensor.cast(DType::kFloat32);
  }
  if (!own.slots.empty() && (!find_slot(own, "exp_avg") || !find_slot(own, "exp_avg_sq")))
    throw cannot_join(model, "it is not Adam");
  own.optimizer_name = own.slots.empty() ? "" : own.name;
}

/// The job's groups without members, with the betas and the epsilon that the moments were made
/// with.
std::vector<OptimizerGroup> groups_for(const Checkpoint& job, const Checkpoint& model,
                                       int64_t step) {
  const std::vector<OptimizerGroup>& own = model.optimizer.value().groups;
  const auto arena = std::make_shared<Arena>();
  return mapped(job.optimizer.value().groups, [&](const OptimizerGroup& group) {
    Value settings = arena->retain(group.settings);
    for (const std::string_view key : {"betas", "eps"}) {
      if (own.empty() || !own[0].settings.root.find(key)) continue;
      const Value value = arena->retain(own[0].settings).at(key);
      for (const OptimizerGroup& other : own) {
        if (!other.members.empty() && pickle(other.settings.root.get(key)) != pickle(value))
          throw cannot_join(model, formatted("its groups differ in {}", key));
      }
      settings =
          arena->with(settings, key, value.is_sequence() ? arena->tuple(value.items()) : value);
    }
    if (settings.find("step")) settings = arena->with(settings, "step", arena->integer(step));
    return OptimizerGroup{{arena, settings}};
  });
}

/// Gives the model the job's args and scheduler, as they would be after `step` of the job's steps.
void take_run_state(const Checkpoint& job, int64_t step, Checkpoint& model) {
  const int64_t samples = step * args_of(job).required_count("global_batch_size");
  model.notes.list("left out", top_keys(other_state(model)));
  model.extras.clear();
  const auto arena = std::make_shared<Arena>();
  for (const std::string_view key : {"checkpoint_version", "grad_scaler"}) {
    if (const std::optional<Document> value = job.extra(key)) model.set_extra(key, *value);
  }
  if (const std::optional<Document> scheduler = job.extra(kSchedulerKey)) {
    model.set_extra(kSchedulerKey, {arena, arena->with(arena->retain(*scheduler), "num_steps",
                                                       arena->integer(samples))});
  }
  ArgsEditor args(args_of(job).document());
  args.set_count("consumed_train_samples", samples);
  for (const char* key : {"skipped_train_samples", "consumed_valid_samples"})
    args.set_count(key, 0);
  model.set_extra("args", args.finish());
  model.set_extra("iteration", {arena, arena->integer(step)});
  model.step = step;
  model.origin.degrees = job.origin.degrees;
  model.origin.stage_layers = job.origin.stage_layers;
  model.templates.erase(kMadeArgsTemplate);
  if (job.templates.contains(kTrainStateName)) model.templates[kTrainStateName] = {};
  model.notes.add(
      formatted("the run goes on at iteration {}, which the new job counts as {} samples; the "
                "learning rate's "
                "schedule and the weight decay are the job's",
                step, samples));
}

}  // namespace

const Checkpoint* job_in(const WriteOptions& options) {
  return options.like && options.like->origin.format.framework == Framework::kMegatron
             ? &*options.like
             : nullptr;
}

bool take_names_of(const Checkpoint& job, Checkpoint& model) {
  const std::vector<std::optional<size_t>> positions = positions_in(job, model);
  if (spelling_of(job.parameters) == Spelling::kLegacy ||
      !std::ranges::all_of(positions, &std::optional<size_t>::has_value))
    return false;
  std::multimap<size_t, Parameter> sorted;
  for (size_t i = 0; i < positions.size(); ++i)
    sorted.emplace(positions[i].value(), std::move(model.parameters[i]));
  model.parameters.clear();
  for (auto& [position, parameter] : sorted)
    model.parameters.emplace_back(std::move(parameter)).name = job.parameters[position].name;
  follow_new_names(model);
  return true;
}

void warn_of_unloaded_weights(const Checkpoint& job, Checkpoint& model) {
  const std::vector<std::string> names = weights_only_in(job, model);
  if (names.empty()) return;
  model.notes.warn(
      formatted("the job of {} has weights that the source lacks, and may leave them random: {}",
                job.origin.path, abridged(names)));
}

void mark_groups(Checkpoint& source) {
  require_named_optimizer(source);
  copy_steps_from_groups(source);
  attach_loose_state(source.parameters);
  Arena arena;
  std::map<std::string_view, Tensor> marks;
  const std::vector<OptimizerGroup>& groups = source.optimizer.value().groups;
  for (size_t i = 0; i < groups.size(); ++i) {
    const Tensor mark = scalar_of(arena.integer(static_cast<int64_t>(i))).value();
    for (const std::string& member : groups[i].members) marks.emplace(member, mark);
  }
  for (Parameter& parameter : source.parameters) {
    if (!parameter.slots.empty() && marks.contains(parameter.optimizer_name))
      parameter.slots.push_back({std::string(kGroupSlot), marks.at(parameter.optimizer_name)});
  }
}

void join_job(const Checkpoint& job, Checkpoint& model) {
  if (const std::vector<std::string> names = weights_only_in(job, model); !names.empty())
    throw cannot_join(model, formatted("only the new job has {}", abridged(names)));
  const int64_t step = common_step(model);
  std::vector<OptimizerGroup> groups = groups_for(job, model, step);
  std::map<std::string_view, size_t> group_of;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const std::string& member : job.optimizer.value().groups[i].members)
      group_of.emplace(member, i);
  }
  const std::vector<std::optional<size_t>> positions = positions_in(job, model);
  for (size_t i = 0; i < positions.size(); ++i) {
    Parameter& own = model.parameters[i];
    if (!positions[i]) throw cannot_join(model, formatted("the new job has no '{}'", own.name));
    const Parameter& twin = job.parameters[positions[i].value()];
    fit_state(twin, model, own);
    if (!own.slots.empty()) groups[group_of.at(twin.optimizer_name)].members.push_back(own.name);
  }
  model.optimizer = {.groups = std::move(groups)};
  take_run_state(job, step, model);
}

}  // namespace reshard
