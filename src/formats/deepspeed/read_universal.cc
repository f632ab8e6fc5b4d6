#include "formats/deepspeed/read_universal.h"

#include <unordered_map>

#include "containers/torch/file.h"
#include "engine/input_file.h"
#include "formats/deepspeed/read_state.h"
#include "models/optimizer_tree.h"
#include "models/parameters.h"

namespace reshard::deepspeed {
namespace {

Tensor tensor_in(const fs::path& path, Checkpoint& whole) {
  TorchFile file(path, TorchFile::Root::kAny);
  whole.origin.files.push_back(path);
  return reading(file.name(), [&] {
    const Value value = file.root().is_mapping() ? file.root().at("param") : file.root();
    const std::optional<Tensor> number = scalar_of(value);
    return number ? *number : file.tensor(value, path.stem().string());
  });
}

/// A vocabulary comes without its padding.
Tensor in_shape(const Tensor& tensor, const Dims& shape, const fs::path& path) {
  if (tensor.rank() > 1 && tensor.rank() == shape.size()) return tensor;
  return reading(path.string(), [&] { return tensor.reshape(shape); });
}

std::optional<Tensor> common_step(const Checkpoint& whole) {
  const Settings saved = template_of(whole, kOptimizerTemplate);
  for (const Pair& state : saved.get("optimizer_state_dict").get("state").fields()) {
    const Value step = state.value.get("step");
    if (is_tensor_call(step)) return TensorRebuilder(saved.where()).rebuild(step, "step");
    return scalar_of(step);
  }
  return std::nullopt;
}

void add_slots(const fs::path& folder, const Dims& shape, Parameter& parameter, Checkpoint& whole) {
  require_files(std::vector{folder / "exp_avg.pt", folder / "exp_avg_sq.pt"}, folder.string());
  for (const std::string& name : Folder::list(folder).names) {
    const fs::path path = folder / name;
    if (path.extension() != ".pt" || name == "fp32.pt") continue;
    const Tensor tensor = tensor_in(path, whole);
    parameter.slots.push_back({path.stem(), name == "step.pt" ? in_shape(tensor, {}, path)
                                                              : in_shape(tensor, shape, path)});
  }
  const std::optional<Tensor> step = common_step(whole);
  if (step && !find_slot(parameter, "step")) parameter.slots.push_back({"step", *step});
}

}  // namespace

void add_universal_groups(const TagFolder& tag, std::span<Checkpoint> ranks) {
  const TorchFile file(
      ranks[0].origin.files.emplace_back(tag.path() / "zero" / "optimizer_state.pt"));
  for (Checkpoint& rank : ranks) {
    rank.templates[kOptimizerTemplate] = file.keep(file.root());
    rank.optimizer = reading(file.name(), [&] {
      return groups_for(file.keep(file.root().at("param_groups")),
                        template_of(rank, kModelTemplate),
                        !tag.is_stage3() && file.root().find("zero_stage"));
    });
  }
}

void add_universal_state(const TagFolder& tag, bool reads_state, Checkpoint& whole) {
  std::unordered_map<const void*, Parameter> owners;
  for (Parameter& parameter : whole.parameters) {
    if (parameter.optimizer_name.empty() || !parameter.weight) continue;
    const Tensor saved = *parameter.weight;
    if (!reads_state && saved.problem() == nullptr) continue;
    const fs::path folder =
        path_inside(tag.path() / "zero", parameter.optimizer_name, tag.path().string());
    const Tensor master = in_shape(tensor_in(folder / "fp32.pt", whole), saved.shape(), folder);
    if (saved.problem() != nullptr) parameter.weight = master.cast(saved.dtype());
    parameter.master = master;
    if (reads_state) add_slots(folder, master.shape(), parameter, whole);
    owners.emplace(saved.identity(), parameter);
  }
  for (Parameter& alias : whole.parameters) {
    const auto owner = alias.weight && alias.optimizer_name.empty()
                           ? owners.find(alias.weight->identity())
                           : owners.end();
    if (owner != owners.end())
      std::tie(alias.weight, alias.master) = std::tie(owner->second.weight, owner->second.master);
  }
}

}  // namespace reshard::deepspeed
