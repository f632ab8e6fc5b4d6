#include "state/parameters.h"

#include <algorithm>
#include <unordered_map>

#include "engine/read/replicas.h"
#include "state/names.h"

namespace reshard {
using MaybeTensor = std::optional<Tensor>;

MaybeTensor find_slot(const Parameter& parameter, std::string_view slot) {
  const auto found = std::ranges::find(parameter.slots, slot, &NamedTensor::name);
  return found == parameter.slots.end() ? std::nullopt : MaybeTensor(found->tensor);
}

Parameter transformed(Parameter parameter, const std::function<Tensor(const Tensor&)>& change) {
  return combined({&parameter, 1}, [&](std::span<const Tensor> one) { return change(one[0]); });
}

Parameter combined(std::span<const Parameter> parts,
                   const std::function<Tensor(std::span<const Tensor>)>& combine) {
  const auto combine_each = [&](std::string_view what, const auto& get) {
    std::vector<Tensor> tensors;
    for (const Parameter& part : parts) {
      const MaybeTensor& tensor = std::invoke(get, part);
      if (!tensor || (part.weight && tensor->shape() != part.weight->shape()))
        throw Malformed("'{}' has no {} in the shape of its weight", part.name, what);
      tensors.push_back(*tensor);
    }
    return combine(tensors);
  };
  Parameter result = parts[0];
  for (const Parameter& part : parts) {
    if (part.slots.size() != result.slots.size() ||
        part.master.has_value() != result.master.has_value()) {
      throw Malformed("the optimizer keeps other state for '{}' than for '{}'", part.name,
                      result.name);
    }
  }
  if (result.weight) result.weight = combine_each("weight", &Parameter::weight);
  if (result.master) result.master = combine_each("master copy", &Parameter::master);
  for (NamedTensor& slot : result.slots) {
    if (slot.tensor.rank() == 0) continue;
    slot.tensor =
        combine_each(slot.name, [&](const Parameter& part) { return find_slot(part, slot.name); });
  }
  return result;
}

Parameter with_rows(const Parameter& parameter, int64_t rows) {
  return transformed(parameter, [&](const Tensor& tensor) {
    Dims padding = tensor.shape();
    if (padding.empty() || padding[0] >= rows) return tensor.narrow(0, 0, rows);
    padding[0] = rows - padding[0];
    return Tensor::concatenate(std::array{tensor, Tensor::zeros(tensor.dtype(), padding)}, 0);
  });
}

const Dims& shape_of(const Parameter& parameter) {
  if (!parameter.weight) throw Malformed("'{}' has no weight", parameter.optimizer_name);
  return parameter.weight->shape();
}

std::vector<Parameter> parameters_of(std::span<const NamedTensor> weights) {
  return mapped(weights, [](const NamedTensor& one) {
    return Parameter{.name = one.name, .weight = one.tensor};
  });
}

int64_t count_elements(std::span<const Parameter> parameters) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (parameter.weight) count = checked_add(count, parameter.weight->numel());
  }
  return count;
}

Tensor sample_of(const Tensor& tensor) {
  constexpr int64_t kSampledElements = 4096;
  return tensor.flatten().narrow(0, 0, std::min(tensor.numel(), kSampledElements));
}

bool rounds_to(const Tensor& master, const Tensor& weight) {
  return master.shape() == weight.shape() && is_floating(master.dtype()) &&
         is_floating(weight.dtype()) && is_rounding_of(sample_of(weight), sample_of(master));
}

bool is_rounded_master(const Parameter& parameter) {
  if (!parameter.weight || !parameter.master) return false;
  const std::span<const Tensor> inputs = parameter.weight->recipe().inputs();
  return inputs.size() == 1 && inputs[0].identity() == parameter.master->identity();
}

const Parameter* find_parameter(std::span<const Parameter> parameters, std::string_view name) {
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  return found == parameters.end() ? nullptr : &*found;
}

void attach_loose_state(std::vector<Parameter>& parameters) {
  std::unordered_map<std::string, Parameter*> stateless;
  for (Parameter& one : parameters) {
    if (one.weight && one.optimizer_name.empty()) stateless.emplace(plain_name(one.name), &one);
  }
  for (Parameter& state : parameters) {
    const auto owner = stateless.extract(state.weight ? "" : plain_name(state.optimizer_name));
    if (!owner) continue;
    state.name = owner.mapped()->name;
    state.weight = owner.mapped()->weight;
    std::swap(state, *owner.mapped());
    state = {};
  }
  std::erase_if(parameters,
                [](const Parameter& one) { return !one.weight && one.optimizer_name.empty(); });
}

void follow_new_names(Checkpoint& checkpoint) {
  std::unordered_map<std::string, std::vector<std::string>> successors;
  for (Parameter& parameter : checkpoint.parameters) {
    if (parameter.optimizer_name.empty()) continue;
    const std::string name = parameter.name.empty() ? parameter.optimizer_name : parameter.name;
    successors[std::exchange(parameter.optimizer_name, name)].push_back(name);
  }
  if (!checkpoint.optimizer || !checkpoint.optimizer->has_names) return;
  checkpoint.optimizer->as_saved.clear();
  for (OptimizerGroup& group : checkpoint.optimizer->groups) {
    for (const std::string& member : std::exchange(group.members, {}))
      std::ranges::copy(successors[member], std::back_inserter(group.members));
  }
}

std::optional<DType> main_dtype(std::span<const NamedTensor> weights) {
  std::map<DType, int64_t> amounts;
  for (const auto& [name, tensor] : weights) {
    if (is_floating(tensor.dtype()) && width_of(tensor.dtype()) > 1) {
      amounts[tensor.dtype()] = checked_add(amounts[tensor.dtype()], tensor.numel());
    }
  }
  if (amounts.empty()) return std::nullopt;
  return std::ranges::max_element(amounts, {}, [](const auto& amount) { return amount.second; })
      ->first;
}

}  // namespace reshard
