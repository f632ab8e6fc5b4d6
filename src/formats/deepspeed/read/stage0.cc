#include <algorithm>
#include <map>

#include "formats/deepspeed/read/read.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"
#include "state/training_tree.h"

namespace reshard::deepspeed {
namespace {

Error unnamed_masters(const TorchFile& file) {
  return ambiguous(
      "{}: without ZeRO the master weights have no names, and the files do not tell which weight "
      "each is",
      file.name());
}

/// Mixed precision keeps a list of master weights for each group. A fused optimizer keeps one flat
/// tensor instead, which cannot be placed.
void add_masters(TorchFile& file, Value saved, SavedOptimizer& state) {
  if (saved.find("fp32_groups_flat"))
    throw unnamed_masters(file).with_cause(Cause::kUnreadableOptimizer);
  const Value masters = saved.get("fp32_groups");
  for (size_t group = 0; !masters.is_none() && group < state.optimizer.groups.size(); ++group) {
    const std::vector<std::string>& members = state.optimizer.groups[group].members;
    for (size_t i = 0; i < members.size(); ++i)
      state.masters.emplace(members[i], file.tensor(masters.at(group).at(i), members[i]));
  }
}

void share_masters_with_tied_names(std::span<Parameter> parameters) {
  std::map<const void*, Tensor> masters;
  for (const Parameter& one : parameters) {
    if (one.weight && one.master) masters.emplace(one.weight->identity(), *one.master);
  }
  for (Parameter& one : parameters) {
    if (one.weight && masters.contains(one.weight->identity()))
      one.master = masters.at(one.weight->identity());
  }
}

}  // namespace

void add_stage0_optimizer(const TagFolder& tag, const PartsToRead& parts, Checkpoint& checkpoint) {
  TorchFile file(tag.model_file(0));
  if (checkpoint.origin.degrees.tp > 1 || file.root().get("module").is_none() ||
      file.root().find("num_experts")) {
    if (parts.optimizer == PartsToRead::Need::kNo &&
        std::ranges::none_of(checkpoint.weights(), is_narrow_float, &NamedTensor::tensor))
      return;
    throw ambiguous(
        "{}: without ZeRO a model-parallel run's optimizer has no names, and cannot be placed",
        file.name())
        .with_cause(Cause::kUnreadableOptimizer);
  }
  const Value saved = file.root().at("optimizer");
  checkpoint.origin.has_model_order = true;
  SavedOptimizer state =
      parse_optimizer(file.leaves_in(saved.find("optimizer_state_dict").value_or(saved)), 0);
  add_masters(file, saved, state);
  const bool has_masters = !state.masters.empty();
  attach_optimizer(checkpoint, std::move(state), parts.order);
  if (has_masters && !checkpoint.optimizer.value().has_names) {
    throw unnamed_masters(file).with_hint(
        suggest_model_order(checkpoint.optimizer.value(), hint_for(Cause::kUnreadableOptimizer)));
  }
  share_masters_with_tied_names(checkpoint.parameters);
}

}  // namespace reshard::deepspeed
