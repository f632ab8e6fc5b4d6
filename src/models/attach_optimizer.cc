#include "models/attach_optimizer.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/text.h"
#include "models/names.h"

namespace reshard {
namespace {

/// What model.parameters() would give, if nothing is frozen: each weight once, and no buffers.
std::vector<NamedTensor> presumed_parameters(const Checkpoint& checkpoint) {
  std::vector<NamedTensor> parameters;
  std::unordered_set<const void*> seen;
  for (const Parameter& parameter : checkpoint.parameters) {
    if (parameter.weight && parameter.kind != Parameter::Kind::kBuffer &&
        is_floating(parameter.weight->dtype()) &&
        seen.insert(parameter.weight->identity()).second) {
      parameters.push_back({parameter.name, *parameter.weight});
    }
  }
  return parameters;
}

/// Positions determine names only if one group has every parameter, and the shapes bear that out.
bool name_by_position(SavedOptimizer& saved, const std::vector<NamedTensor>& parameters) {
  std::vector<OptimizerGroup>& groups = saved.optimizer.groups;
  if (groups.size() != 1 || groups[0].members.size() != parameters.size()) return false;
  std::unordered_map<std::string, const NamedTensor*> by_position;
  for (size_t i = 0; i < parameters.size(); ++i) by_position[groups[0].members[i]] = &parameters[i];
  const auto fits = [&](const SavedOptimizer::State& state) {
    const auto parameter = by_position.find(state.parameter);
    return parameter != by_position.end() &&
           std::ranges::all_of(state.slots, [&](const NamedTensor& slot) {
             return slot.tensor.rank() == 0 ||
                    slot.tensor.shape() == parameter->second->tensor.shape();
           });
  };
  if (!std::ranges::all_of(saved.states, fits)) return false;
  for (SavedOptimizer::State& state : saved.states)
    state.parameter = by_position[state.parameter]->name;
  for (std::string& member : groups[0].members) member = by_position[member]->name;
  saved.optimizer.has_names = true;
  return true;
}

class Matcher {
 public:
  Matcher(std::vector<Parameter>& parameters, bool has_names) : parameters_(parameters) {
    for (size_t i = 0; has_names && i < parameters.size(); ++i) {
      by_model_name_.emplace(without_wrappers(parameters[i].name), i);
    }
  }

  Parameter& parameter_called(const std::string& optimizer_name) {
    const auto [known, is_new] = by_optimizer_name_.emplace(optimizer_name, parameters_.size());
    if (is_new) {
      const std::string plain = without_wrappers(optimizer_name);
      auto match = by_model_name_.extract(plain);
      if (!match) match = by_model_name_.extract(without_adapter_name(plain));
      if (match) {
        known->second = match.mapped();
      } else {
        parameters_.emplace_back();
      }
      parameters_[known->second].optimizer_name = optimizer_name;
    }
    return parameters_[known->second];
  }

  bool has_weight_for(const std::string& optimizer_name) const {
    const std::string plain = without_wrappers(optimizer_name);
    return by_optimizer_name_.contains(optimizer_name) || by_model_name_.contains(plain) ||
           by_model_name_.contains(without_adapter_name(plain));
  }

 private:
  std::vector<Parameter>& parameters_;
  std::unordered_map<std::string, size_t> by_model_name_;
  std::unordered_map<std::string, size_t> by_optimizer_name_;
};

}  // namespace

void attach_optimizer(Checkpoint& checkpoint, SavedOptimizer saved) {
  if (!saved.optimizer.has_names) {
    if (checkpoint.origin.has_model_order &&
        name_by_position(saved, presumed_parameters(checkpoint))) {
      checkpoint.warnings.emplace_back(
          "the optimizer has positions for names; took them as the model's weights in order, "
          "which is right if it was given model.parameters(): their number and shapes agree");
    } else {
      checkpoint.notes.emplace_back(
          "the optimizer has positions for names, and the files do not tell which weight each is; "
          "its state keeps the positions");
    }
  }
  Matcher matcher(checkpoint.parameters, saved.optimizer.has_names);
  for (SavedOptimizer::State& state : saved.states) {
    Parameter& parameter = matcher.parameter_called(state.parameter);
    parameter.kind = Parameter::Kind::kTrainable;
    parameter.slots = std::move(state.slots);
  }
  // A group may also list frozen parameters, which have no state.
  for (const OptimizerGroup& group : saved.optimizer.groups) {
    for (const std::string& member : group.members) {
      if (matcher.has_weight_for(member)) matcher.parameter_called(member);
    }
  }
  checkpoint.optimizer = std::move(saved.optimizer);
}

}  // namespace reshard
