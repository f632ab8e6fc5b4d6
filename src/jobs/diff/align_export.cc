#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/text.h"
#include "engine/read/replicas.h"
#include "jobs/diff/align.h"
#include "models/adapter_base.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/parameters.h"
#include "state/settings.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

bool is_live_adapter(const Checkpoint& checkpoint) {
  const std::vector<NamedTensor> weights = checkpoint.weights();
  return is_adapter(weights) && std::ranges::any_of(weights, [](const NamedTensor& weight) {
           return saved_adapter_name(weight.name).value_or(weight.name) != weight.name;
         });
}

}  // namespace

void take_merged_optimizer(Checkpoint& own, const Checkpoint& other) {
  constexpr std::string_view kPrefix = "state.";
  const auto is_slot = [&](const Parameter& one) {
    return one.name.starts_with(kPrefix) && one.name.rfind('.') > kPrefix.size();
  };
  if (own.optimizer || !other.optimizer || !std::ranges::all_of(own.parameters, is_slot)) return;
  std::unordered_map<std::string, size_t> positions;
  for (const Parameter& flat : std::exchange(own.parameters, {})) {
    const size_t dot = flat.name.rfind('.');
    const std::string owner = flat.name.substr(kPrefix.size(), dot - kPrefix.size());
    const auto [position, is_new] = positions.emplace(owner, own.parameters.size());
    if (is_new) own.parameters.push_back({.optimizer_name = owner});
    own.parameters[position->second].slots.push_back(
        {flat.name.substr(dot + 1), flat.weight.value()});
  }
}

void reduce_to_adapter(Checkpoint& own, const Checkpoint& other, Notes& notes) {
  if (other.origin.format.is_of_accelerate) leave_out_base_model(own, other, notes);
  if (other.origin.format.framework != Framework::kTransformers ||
      other.origin.path.stem() != "adapter_model" || is_live_adapter(other))
    return;
  std::vector<NamedTensor> weights = own.weights();
  for (NamedTensor& weight : weights) weight.name = plain_name(weight.name);

  const bool saves_embeddings = std::ranges::any_of(other.weights(), [&](const NamedTensor& saved) {
    // peft always saves an embedding that it adapts or trains, but not under its live name.
    return may_be_tied(saved.name) && !contains(saved.name, ".base_layer.") &&
           std::ranges::count(weights, saved.name, &NamedTensor::name) > 0;
  });
  const std::vector<std::string> frozen =
      keep_only_adapter(weights, json_beside(other, "adapter_config.json"), saves_embeddings);
  if (frozen.empty()) return;
  own.parameters.clear();
  own.optimizer.reset();
  for (auto& [name, tensor] : weights)
    own.parameters.push_back({.name = std::move(name), .weight = std::move(tensor)});
  notes.add(formatted("compared only the adapter, and not the base model's {}",
                      counted(std::ssize(frozen), "tensor")),
            frozen);
}

void tie_copies(Checkpoint& own, const Checkpoint& other) {
  std::unordered_map<const void*, int> uses;
  for (const NamedTensor& weight : other.weights()) ++uses[weight.tensor.identity()];
  for (Parameter& copy : own.parameters) {
    if (!copy.weight || copy.master || !copy.slots.empty() || !may_be_tied(copy.name)) continue;
    const Parameter* twin = find_parameter(other.parameters, copy.name);
    if (twin != nullptr && twin->weight && uses[twin->weight->identity()] == 1) continue;
    const auto first = std::ranges::find_if(own.parameters, [&](const Parameter& one) {
      return &one != &copy && one.weight && may_be_tied(one.name) &&
             find_parameter(other.parameters, one.name) != nullptr &&
             are_identical(*one.weight, *copy.weight);
    });
    if (first == own.parameters.end()) continue;
    copy.weight = first->weight;
    copy.master = first->master;
  }
}

}  // namespace reshard
