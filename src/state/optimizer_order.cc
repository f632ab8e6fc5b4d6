#include "state/optimizer_order.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "engine/read/gather.h"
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

/// Unset unless one group has as many members as the model has parameters, and all of them fit.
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

/// Unset unless each master weight rounds to exactly one of the model's, and no two to the same.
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

void rename(SavedOptimizer& saved, const Assignment& assignment) {
  for (SavedOptimizer::State& state : saved.states)
    state.parameter = assignment.at(state.parameter)->name;
  for (OptimizerGroup& group : saved.optimizer.groups) {
    for (std::string& member : group.members) member = assignment.at(member)->name;
  }
  for (const auto& [position, master] : std::exchange(saved.masters, {}))
    saved.masters.emplace(assignment.at(position)->name, master);
  saved.optimizer.has_names = true;
}

}  // namespace

void name_positions(SavedOptimizer& saved, const Checkpoint& model, PartsToRead::Order order) {
  const std::vector<NamedTensor> parameters = presumed_parameters(model);
  const std::optional<Assignment> in_order =
      model.origin.has_model_order ? in_model_order(saved, parameters) : std::nullopt;
  if (in_order && (order != PartsToRead::Order::kUnknown || is_only_fit(saved, *in_order))) {
    rename(saved, *in_order);
  } else if (order == PartsToRead::Order::kModel) {
    throw usage_error("{} cannot name the optimizer's state, since {}",
                      option::kOptimizerOrder("model"),
                      model.origin.has_model_order
                          ? "it is not one group with all of the model's weights in their order"
                          : "only torch.save files keep the order of a model's weights");
  } else if (const std::optional<Assignment> proved = by_master_weights(saved, parameters)) {
    rename(saved, *proved);
  } else {
    saved.optimizer.fits_model_order = in_order.has_value();
  }
}

}  // namespace reshard
