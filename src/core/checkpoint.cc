#include "core/checkpoint.h"

#include <algorithm>

namespace reshard {

std::optional<Location> Checkpoint::side_file(std::string_view name) const {
  for (const Location& file : side_files) {
    if (file.filename() == name) return file;
  }
  return std::nullopt;
}

std::optional<Document> Checkpoint::extra(std::string_view key) const {
  for (const Leaf& leaf : extras) {
    if (leaf.path.size() == 1 && leaf.path[0].text == key && leaf.tensor() == nullptr)
      return leaf.value();
  }
  return std::nullopt;
}

void Checkpoint::set_extra(std::string_view key, Document value) {
  std::erase_if(extras,
                [&](const Leaf& leaf) { return !leaf.path.empty() && leaf.path[0].text == key; });
  extras.push_back(Leaf::of_value({{std::string(key)}}, std::move(value)));
}

std::vector<NamedTensor> Checkpoint::weights() const {
  std::vector<NamedTensor> tensors;
  for (const Parameter& parameter : parameters) {
    if (parameter.weight) tensors.push_back({parameter.name, *parameter.weight});
  }
  return tensors;
}

std::vector<NamedTensor> Checkpoint::master_weights() const {
  std::vector<NamedTensor> tensors;
  if (std::ranges::none_of(parameters, [](const Parameter& p) { return p.master.has_value(); })) {
    return tensors;
  }
  for (const Parameter& parameter : parameters) {
    const std::optional<Tensor>& best = parameter.master ? parameter.master : parameter.weight;
    if (best && !parameter.name.empty()) tensors.push_back({parameter.name, *best});
    if (parameter.master && !parameter.optimizer_name.empty() &&
        parameter.optimizer_name != parameter.name)
      tensors.push_back({parameter.optimizer_name, *parameter.master});
  }
  return tensors;
}

std::vector<NamedTensor> Checkpoint::optimizer_state() const {
  std::vector<NamedTensor> tensors;
  for (const Parameter& parameter : parameters) {
    for (const auto& [slot, tensor] : parameter.slots) {
      tensors.push_back({slot_name(parameter.optimizer_name, slot), tensor});
    }
  }
  return tensors;
}

}  // namespace reshard
