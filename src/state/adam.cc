#include "state/adam.h"

#include <algorithm>
#include <unordered_map>

#include "containers/torch/rebuild.h"
#include "engine/read/gather.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"
#include "state/settings.h"

namespace reshard {
namespace {

bool has_moments(const Parameter& parameter) {
  return find_slot(parameter, "exp_avg") && find_slot(parameter, "exp_avg_sq");
}

int64_t count_in(const Tensor& step) {
  const double number = step.numel() == 1 ? read_numbers(step)[0] : -1;
  if (number >= 0 && number < 1e18) return static_cast<int64_t>(number);
  throw Malformed("a step of its optimizer is no count");
}

std::optional<int64_t> step_in_group(const OptimizerGroup& group) {
  const Value step = group.settings.root.get("step");
  const std::optional<Tensor> tensor = is_tensor_call(step)
                                           ? TensorRebuilder("the optimizer").rebuild(step, "step")
                                           : scalar_of(step);
  return tensor ? std::optional(count_in(*tensor)) : std::nullopt;
}

/// Reads and changes the steps of the parameters that Adam trains.
class Steps {
 public:
  explicit Steps(Checkpoint& checkpoint) : optimizer_(checkpoint.optimizer.value()) {
    for (Parameter& parameter : checkpoint.parameters) {
      if (has_moments(parameter)) by_name_.emplace(parameter.optimizer_name, &parameter);
    }
  }

  std::vector<Parameter*> members_of(const OptimizerGroup& group) const {
    std::vector<Parameter*> members;
    for (const std::string& name : group.members) {
      if (const auto found = by_name_.find(name); found != by_name_.end())
        members.push_back(found->second);
    }
    return members;
  }

  std::optional<int64_t> of(const Parameter& parameter) {
    const std::optional<Tensor> step = find_slot(parameter, "step");
    if (!step) return std::nullopt;
    // All parameters of one of ZeRO's flat tensors share a step, which is read once.
    auto known = counts_.find(step->identity());
    if (known == counts_.end())
      known = counts_.try_emplace(step->identity(), *step, count_in(*step)).first;
    return known->second.second;
  }

  void set(Parameter& parameter, int64_t count, DType dtype) {
    const Tensor step = is_floating(dtype)
                            ? scalar_of(arena_.real(static_cast<double>(count))).value().cast(dtype)
                            : scalar_of(arena_.integer(count)).value();
    const auto slot = std::ranges::find(parameter.slots, "step", &NamedTensor::name);
    if (slot == parameter.slots.end()) {
      parameter.slots.insert(parameter.slots.begin(), {"step", step});
    } else {
      slot->tensor = step;
    }
    optimizer_.as_saved.clear();
  }

  void cast_all(DType dtype) {
    for (const auto& [name, parameter] : by_name_) {
      const std::optional<Tensor> step = find_slot(*parameter, "step");
      if (step && step->dtype() != dtype && step->problem() == nullptr)
        set(*parameter, of(*parameter).value(), dtype);
    }
  }

  void remove_all() {
    for (const auto& [name, parameter] : by_name_)
      std::erase_if(parameter->slots, [](const NamedTensor& slot) { return slot.name == "step"; });
    optimizer_.as_saved.clear();
  }

 private:
  Optimizer& optimizer_;
  Arena arena_;
  std::unordered_map<std::string, Parameter*> by_name_;
  /// Keeps each tensor alive, so that no new one takes its identity.
  std::unordered_map<const void*, std::pair<Tensor, int64_t>> counts_;
};

void require_same_update(const Settings& group, const AdamForm& form) {
  const auto refuse = [&](std::string_view setting) {
    throw unsupported("{}: its optimizer has {}, which the new job's Adam would ignore",
                      group.where(), setting)
        .with_hint(message("pass {} with a checkpoint of a job that has it too, or {}",
                           option::kLike, option::kOptimizer(false)));
  };
  if (!form.reads_bias_correction && group.has("bias_correction") &&
      !group.is_set("bias_correction"))
    refuse("bias_correction=False");
  for (const char* variant : {"amsgrad", "maximize"}) {
    if (form.lacks_variants && group.is_set(variant)) refuse(formatted("{}=True", variant));
  }
}

/// A step that the group already has is kept up to date, even if the new job does not read it.
Value with_step(Value settings, const OptimizerGroup& group, const AdamForm& form, Steps& steps,
                Arena& arena) {
  if (!form.has_step_in_group && !settings.find("step")) return settings;
  const std::vector<Parameter*> members = steps.members_of(group);
  std::set<std::optional<int64_t>> counts;
  for (const Parameter* member : members) counts.insert(steps.of(*member));
  if (counts.size() > 1 && !form.has_step_in_state) {
    throw unsupported(
        "the parameters in the group of '{}' have taken different numbers of steps, and the new "
        "job's Adam counts for a whole group",
        members[0]->optimizer_name)
        .with_hint(message("pass {}", option::kOptimizer(false)));
  }
  if (counts.size() > 1) return arena.without(settings, "step");
  const std::optional<int64_t> count = counts.empty() ? std::nullopt : *counts.begin();
  return count && count != step_in_group(group)
             ? arena.with(settings, "step", arena.integer(*count))
             : settings;
}

}  // namespace

std::optional<AdamForm> AdamForm::of(const Checkpoint& save) {
  const auto trained = std::ranges::find_if(save.parameters, has_moments);
  if (!save.optimizer || trained == save.parameters.end()) return std::nullopt;
  const auto any_group = [&](bool (Settings::*test)(std::string_view) const, const char* key) {
    return std::ranges::any_of(save.optimizer->groups, [&](const OptimizerGroup& group) {
      return std::invoke(test, Settings(group.settings, ""), key);
    });
  };
  const std::optional<Tensor> step = find_slot(*trained, "step");
  const bool is_torchs = step && !any_group(&Settings::has, "bias_correction");
  return AdamForm{.has_step_in_state = step.has_value(),
                  .step_dtype = step ? std::optional(step->dtype()) : std::nullopt,
                  .has_step_in_group = !step || any_group(&Settings::has, "step"),
                  .reads_bias_correction = !is_torchs,
                  .lacks_variants = !is_torchs && !any_group(&Settings::is_set, "amsgrad") &&
                                    !any_group(&Settings::is_set, "maximize")};
}

void copy_steps_from_groups(Checkpoint& checkpoint) {
  if (!checkpoint.optimizer) return;
  Steps steps(checkpoint);
  for (const OptimizerGroup& group : checkpoint.optimizer->groups) {
    const std::vector<Parameter*> members = steps.members_of(group);
    const std::optional<int64_t> count = members.empty() ? std::nullopt : step_in_group(group);
    if (!count) continue;
    for (Parameter* member : members) {
      // A job that resumed from another kind of Adam also saves the counter that it never advanced.
      // So the higher of the two counts is the true one.
      if (steps.of(*member) >= count) continue;
      const std::optional<Tensor> stale = find_slot(*member, "step");
      steps.set(*member, *count, stale ? stale->dtype() : DType::kFloat32);
    }
  }
}

void fit_adam(Checkpoint& checkpoint, const AdamForm& form) {
  if (!checkpoint.optimizer) return;
  Steps steps(checkpoint);
  const auto arena = std::make_shared<Arena>();
  for (OptimizerGroup& group : checkpoint.optimizer->groups) {
    Value settings = arena->retain(group.settings);
    if (!settings.find("betas")) continue;
    require_same_update({group.settings, checkpoint.origin.path.string()}, form);
    if (form.reads_bias_correction && !settings.find("bias_correction"))
      settings = arena->with(settings, "bias_correction", Arena::boolean(true));
    settings = with_step(settings, group, form, steps, *arena);
    if (settings.identity() == group.settings.root.identity()) continue;
    group.settings = {arena, settings};
    checkpoint.optimizer->as_saved.clear();
  }
  if (!form.has_step_in_state) steps.remove_all();
  if (form.step_dtype) steps.cast_all(*form.step_dtype);
}

void count_steps_as_torch(Checkpoint& checkpoint) {
  copy_steps_from_groups(checkpoint);
  if (checkpoint.optimizer) Steps(checkpoint).cast_all(DType::kFloat32);
}

}  // namespace reshard
