// optimizer.state_dict() keys state by position, and nothing forces the positions to follow the
// model. Moments given to the wrong weight of the same shape would load without an error.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "engine/read/gather.h"
#include "state/names.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"

namespace reshard {
namespace {

/// The weight at each of the optimizer's positions.
using Assignment = std::unordered_map<std::string, const NamedTensor*>;

/// What model.parameters() would give: each weight once, and no buffers.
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

bool fits(const SavedOptimizer& saved, const Assignment& assignment) {
  const auto state_fits = [&](const SavedOptimizer::State& state) {
    const auto weight = assignment.find(state.parameter);
    return weight != assignment.end() &&
           std::ranges::all_of(state.slots, [&](const NamedTensor& slot) {
             return slot.tensor.rank() == 0 ||
                    slot.tensor.shape() == weight->second->tensor.shape();
           });
  };
  const auto master_fits = [&](const auto& master) {
    return rounds_to(master.second, assignment.at(master.first)->tensor);
  };
  return std::ranges::all_of(saved.states, state_fits) &&
         std::ranges::all_of(saved.masters, master_fits);
}

/// Assigns the weights in the model's order. Unset unless the optimizer is one group with as many
/// members as the model has parameters, and all of them fit.
std::optional<Assignment> in_model_order(const SavedOptimizer& saved,
                                         std::span<const NamedTensor> parameters) {
  const std::vector<OptimizerGroup>& groups = saved.optimizer.groups;
  if (groups.size() != 1 || groups[0].members.size() != parameters.size()) return std::nullopt;
  Assignment assignment;
  for (size_t i = 0; i < parameters.size(); ++i) assignment[groups[0].members[i]] = &parameters[i];
  return fits(saved, assignment) ? std::optional(assignment) : std::nullopt;
}

/// Whether the shape of each state's slots rules out every weight but the assigned one.
bool is_only_fit(const SavedOptimizer& saved, const Assignment& assignment) {
  std::map<Dims, int64_t> counts;
  for (const auto& [position, weight] : assignment) ++counts[weight->tensor.shape()];
  return std::ranges::all_of(saved.states, [&](const SavedOptimizer::State& state) {
    const Dims& shape = assignment.at(state.parameter)->tensor.shape();
    const auto shows_shape = [&](const NamedTensor& slot) { return slot.tensor.shape() == shape; };
    return counts.at(shape) == 1 && std::ranges::any_of(state.slots, shows_shape);
  });
}

/// Assigns each position the weight that its master copy rounds to. Unset unless each master copy
/// rounds to exactly one weight, and no two round to the same.
std::optional<Assignment> by_master_weights(const SavedOptimizer& saved,
                                            std::span<const NamedTensor> parameters) {
  if (saved.masters.empty()) return std::nullopt;
  const auto signature = [](const Tensor& tensor) {
    return tensor.describe() + read_bytes(sample_of(tensor));
  };
  std::unordered_multimap<std::string, const NamedTensor*> weights;
  std::unordered_set<DType> dtypes;
  for (const NamedTensor& parameter : parameters) {
    weights.emplace(signature(parameter.tensor), &parameter);
    dtypes.insert(parameter.tensor.dtype());
  }
  Assignment assignment;
  for (const auto& [position, master] : saved.masters) {
    for (const DType dtype : dtypes) {
      const std::string rounded = signature(master.cast(dtype));
      if (!weights.contains(rounded)) continue;
      if (weights.count(rounded) > 1 ||
          !assignment.emplace(position, weights.extract(rounded).mapped()).second)
        return std::nullopt;
    }
    if (!assignment.contains(position)) return std::nullopt;
  }
  return fits(saved, assignment) ? std::optional(assignment) : std::nullopt;
}

void replace_positions(SavedOptimizer& saved, const Assignment& assignment) {
  for (SavedOptimizer::State& state : saved.states)
    state.parameter = assignment.at(state.parameter)->name;
  for (OptimizerGroup& group : saved.optimizer.groups) {
    for (std::string& member : group.members) member = assignment.at(member)->name;
  }
  for (const auto& [position, master] : std::exchange(saved.masters, {}))
    saved.masters.emplace(assignment.at(position)->name, master);
  saved.optimizer.has_names = true;
}

/// Replaces the positions with the names of the model's weights, if those can be determined.
void name_positions(SavedOptimizer& saved, const Checkpoint& model, PartsToRead::Order order) {
  const std::vector<NamedTensor> parameters = presumed_parameters(model);
  const std::optional<Assignment> in_order =
      model.origin.has_model_order ? in_model_order(saved, parameters) : std::nullopt;
  if (in_order && (order != PartsToRead::Order::kUnknown || is_only_fit(saved, *in_order))) {
    replace_positions(saved, *in_order);
  } else if (order == PartsToRead::Order::kModel) {
    throw usage_error("{} cannot name the optimizer's state, since {}",
                      option::kOptimizerOrder("model"),
                      model.origin.has_model_order
                          ? "it is not one group with all of the model's weights in their order"
                          : "only torch.save files keep the order of a model's weights");
  } else if (const std::optional<Assignment> proved = by_master_weights(saved, parameters)) {
    replace_positions(saved, *proved);
  } else {
    saved.optimizer.fits_model_order = in_order.has_value();
  }
}

/// Finds a parameter by the optimizer's name for it, which may differ from the model's name.
class ParameterIndex {
 public:
  ParameterIndex(std::vector<Parameter>& parameters, bool has_names) : parameters_(parameters) {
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
  ParameterIndex index(checkpoint.parameters, saved.optimizer.has_names);
  for (SavedOptimizer::State& state : saved.states) {
    Parameter& parameter = index.parameter_called(state.parameter);
    parameter.kind = Parameter::Kind::kTrainable;
    parameter.slots = std::move(state.slots);
  }
  if (saved.optimizer.has_names) {
    for (const auto& [name, master] : saved.masters) index.parameter_called(name).master = master;
  }

  // A group may also list frozen parameters, which have no state.
  for (const OptimizerGroup& group : saved.optimizer.groups) {
    for (const std::string& member : group.members) {
      if (index.has_weight_for(member)) index.parameter_called(member);
    }
  }
  checkpoint.optimizer = std::move(saved.optimizer);
}

}  // namespace reshard
