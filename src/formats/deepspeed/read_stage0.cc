#include "formats/deepspeed/read_stage0.h"

#include <algorithm>

#include "containers/torch/file.h"
#include "models/attach_optimizer.h"
#include "models/parameters.h"

namespace reshard::deepspeed {
namespace {

/// Mixed precision keeps a list of master copies for each group, or with a fused optimizer one
/// flat tensor.
void add_masters(TorchFile& file, Value saved, Checkpoint& checkpoint) {
  const std::optional<Value> flat = saved.find("fp32_groups_flat");
  const Value masters = flat.value_or(saved.get("fp32_groups"));
  if (masters.is_none()) return;
  if (flat || !checkpoint.optimizer.value().has_names) {
    throw ambiguous(
        "{}: without ZeRO the master weights have no names, and the files do not tell which weight "
        "each is",
        file.name())
        .with_hint("pass --part model, or --no-optimizer to convert");
  }
  const std::vector<std::string>& members = checkpoint.optimizer.value().groups.at(0).members;
  for (size_t i = 0; i < members.size(); ++i) {
    const Tensor weight = find_parameter(checkpoint.parameters, members[i])->weight.value();
    const Tensor master = file.tensor(masters.at(0).at(i), members[i]).reshape(weight.shape());
    for (Parameter& parameter : checkpoint.parameters) {
      if (parameter.weight && parameter.weight->identity() == weight.identity())
        parameter.master = master;
    }
  }
}

}  // namespace

void add_stage0_optimizer(const TagFolder& tag, const Wanted& wanted, Checkpoint& checkpoint) {
  TorchFile file(tag.model_file(0));
  if (checkpoint.origin.degrees.tp > 1 || file.root().get("module").is_none() ||
      file.root().find("num_experts")) {
    if (wanted.optimizer == Wanted::Need::kNo &&
        std::ranges::none_of(checkpoint.weights(), is_narrow_float, &NamedTensor::tensor))
      return;
    throw ambiguous(
        "{}: without ZeRO a model-parallel run's optimizer has no names, and cannot be placed",
        file.name())
        .with_hint("pass --part model, or --no-optimizer to convert");
  }
  const Value saved = file.root().at("optimizer");
  checkpoint.origin.has_model_order = true;
  attach_optimizer(
      checkpoint,
      parse_optimizer(file.leaves_in(saved.find("optimizer_state_dict").value_or(saved)), 0));
  add_masters(file, saved, checkpoint);
}

}  // namespace reshard::deepspeed
