// A Universal checkpoint has a file zero/<parameter>/<slot>.pt for each tensor. That holds
// {"param": the whole tensor} if it was made from stage 1 or 2, and a flat tensor if from stage 3.
#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/prefetcher.h"
#include "formats/deepspeed/read/read.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard::deepspeed {
namespace {

Tensor tensor_in(const Location& path) {
  TorchFile file(path, TorchFile::Root::kAny);
  return reading(file.name(), [&] {
    const Value value = file.root().is_mapping() ? file.root().at("param") : file.root();
    const std::optional<Tensor> number = scalar_of(value);
    return number ? *number : file.tensor(value, path.stem());
  });
}

/// Reshapes a flat tensor. A matrix keeps its shape, since a vocabulary is saved unpadded.
Tensor in_shape(const Tensor& tensor, const Dims& shape, const Location& path) {
  if (tensor.rank() > 1 && tensor.rank() == shape.size()) return tensor;
  return reading(path, [&] { return tensor.reshape(shape); });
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

/// What one parameter's folder holds.
struct SavedState {
  Tensor master;
  std::vector<NamedTensor> slots;
  std::vector<Location> files;
};

SavedState state_in(const Location& folder, const Dims& shape, bool with_slots) {
  SavedState state{.master = in_shape(tensor_in(folder / "fp32.pt"), shape, folder),
                   .files = {folder / "fp32.pt"}};
  if (!with_slots) return state;
  require_files(std::vector{folder / "exp_avg.pt", folder / "exp_avg_sq.pt"}, folder.string());
  for (const std::string& name : Folder::list(folder).names) {
    const Location path = folder / name;
    if (path.extension() != ".pt" || name == "fp32.pt") continue;
    state.slots.push_back(
        {path.stem(),
         in_shape(tensor_in(path), name == "step.pt" ? Dims() : state.master.shape(), path)});
    state.files.push_back(path);
  }
  return state;
}

/// All parameters have the same slots, so a file that only some of them lack was lost.
void require_same_slots(std::span<const SavedState> states) {
  std::set<std::string> names;
  for (const SavedState& state : states) {
    for (const Location& file : state.files) names.insert(file.filename());
  }
  for (const SavedState& state : states) {
    if (state.files.size() == names.size()) continue;
    const Location folder = state.files[0].parent_path();
    const auto files = mapped(names, [&](const std::string& name) { return folder / name; });
    require_files(files, folder.string());
  }
}

}  // namespace

void add_universal_groups(const TagFolder& tag, std::span<Checkpoint> ranks) {
  const TorchFile file(
      ranks[0].origin.files.emplace_back(tag.path() / "zero" / "optimizer_state.pt"));
  for (Checkpoint& rank : ranks) {
    rank.templates[kOptimizerTemplate] = file.keep(file.root());
    rank.optimizer = reading(file.name(), [&] {
      return groups_for(file.keep(file.root().at("param_groups")), model_file_of(rank),
                        !tag.is_stage3() && file.root().find("zero_stage"));
    });
  }
}

void add_universal_state(const TagFolder& tag, bool reads_state, Checkpoint& whole) {
  std::vector<Parameter*> to_read;
  for (Parameter& one : whole.parameters) {
    if (!one.optimizer_name.empty() && one.weight &&
        (reads_state || one.weight->problem() != nullptr))
      to_read.push_back(&one);
  }
  Prefetcher<SavedState> opened(tag.path().context(), to_read.size(), [&](size_t i) {
    return state_in(
        path_inside(tag.path() / "zero", to_read[i]->optimizer_name, tag.path().string()),
        to_read[i]->weight->shape(), reads_state);
  });
  std::vector<SavedState> states;
  while (states.size() < to_read.size()) states.push_back(opened.next());
  require_same_slots(states);
  const std::optional<Tensor> step = reads_state ? common_step(whole) : std::nullopt;
  std::unordered_map<const void*, Parameter> owners;
  for (size_t i = 0; i < to_read.size(); ++i) {
    Parameter* parameter = to_read[i];
    SavedState& state = states[i];
    const Tensor saved = parameter->weight.value();
    if (saved.problem() != nullptr) parameter->weight = state.master.cast(saved.dtype());
    parameter->master = state.master;
    append(parameter->slots, std::move(state.slots));
    if (step && !find_slot(*parameter, "step")) parameter->slots.push_back({"step", *step});
    append(whole.origin.files, std::move(state.files));
    owners.emplace(saved.identity(), *parameter);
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
