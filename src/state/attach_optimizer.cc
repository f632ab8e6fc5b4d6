#include "state/attach_optimizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "state/names.h"
#include "state/optimizer_order.h"

namespace reshard {
namespace {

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

void attach_optimizer(Checkpoint& checkpoint, SavedOptimizer saved, PartsToRead::Order order) {
  if (!saved.optimizer.has_names) name_positions(saved, checkpoint, order);
  if (!saved.optimizer.has_names) {
    checkpoint.notes.add(
        "the optimizer has positions for names, and the files do not tell which weight each is; "
        "its state keeps the positions");
  }
  Matcher matcher(checkpoint.parameters, saved.optimizer.has_names);
  for (SavedOptimizer::State& state : saved.states) {
    Parameter& parameter = matcher.parameter_called(state.parameter);
    parameter.kind = Parameter::Kind::kTrainable;
    parameter.slots = std::move(state.slots);
  }
  if (saved.optimizer.has_names) {
    for (const auto& [name, master] : saved.masters) matcher.parameter_called(name).master = master;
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
