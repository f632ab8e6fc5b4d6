#include "models/megatron/fsdp.h"

#include <map>

#include "base/text.h"
#include "containers/pickle/pickle.h"
#include "models/megatron/args.h"
#include "models/megatron/order.h"
#include "models/megatron/sections.h"
#include "state/optimizer_tree.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr std::string_view kGroupsKey = "param_to_group_meta";

std::string unwrapped(std::string_view name) {
  constexpr std::string_view kWrapper = "module.";
  while (name.starts_with(kWrapper)) name.remove_prefix(kWrapper.size());
  return replaced(name, kStoredMtpLayer, kMtpLayer);
}

void join_gates(std::vector<Parameter>& parameters) {
  const auto is_half = [](const std::string& name, std::string_view suffix) {
    return contains(name, ".linear_fc1.") && name.ends_with(suffix);
  };
  std::map<std::string, Parameter> ups;
  for (Parameter& one : std::exchange(parameters, {})) {
    if (is_half(one.name, "_v")) {
      ups.emplace(one.name.substr(0, one.name.size() - 2), std::move(one));
    } else {
      parameters.push_back(std::move(one));
    }
  }
  for (Parameter& gate : parameters) {
    if (!is_half(gate.name, "_w")) continue;
    const std::string name = gate.name.substr(0, gate.name.size() - 2);
    const auto up = ups.extract(name);
    if (!up) throw Malformed("'{}_v' is missing", name);
    gate = combined(std::array{gate, up.mapped()},
                    [](std::span<const Tensor> halves) { return Tensor::concatenate(halves, 0); });
    gate.name = name;
  }
  if (!ups.empty()) throw Malformed("'{}_w' is missing", ups.begin()->first);
}

/// Each parameter has its own copy of its group's settings. Equal ones make a group.
void take_groups(Checkpoint& checkpoint) {
  const auto arena = std::make_shared<Arena>();
  std::map<std::string, Value> settings;
  std::erase_if(checkpoint.extras, [&](const Leaf& leaf) {
    const auto key = std::ranges::find(leaf.path, kGroupsKey, &Key::text);
    if (leaf.path.end() - key != 3 || leaf.tensor() != nullptr) return false;
    Value& own = settings[unwrapped(key[1].text)];
    own = arena->with(own, key[2].text, arena->retain(leaf.value()));
    return true;
  });
  if (!checkpoint.optimizer) return;
  std::vector<OptimizerGroup>& groups = checkpoint.optimizer.emplace().groups;
  std::map<std::string, size_t> positions;
  for (Parameter& parameter : checkpoint.parameters) {
    if (parameter.optimizer_name.empty()) continue;
    parameter.optimizer_name = parameter.name;
    const Value own =
        settings.contains(parameter.name) ? settings.at(parameter.name) : arena->dict();
    const auto [position, is_new] = positions.emplace(pickle(own), groups.size());
    if (is_new) groups.push_back({{arena, own}});
    groups[position->second].members.push_back(parameter.name);
  }
}

}  // namespace

bool is_of_megatron_fsdp(const Checkpoint& checkpoint) {
  return checkpoint.origin.format.is_one_tree &&
         args_of(checkpoint).text("ckpt_format") == "fsdp_dtensor";
}

void undo_megatron_fsdp(Checkpoint& checkpoint) {
  if (!is_of_megatron_fsdp(checkpoint)) return;
  for (Parameter& parameter : checkpoint.parameters) {
    parameter.name = unwrapped(parameter.name);
    parameter.optimizer_name = unwrapped(parameter.optimizer_name);
  }
  attach_loose_state(checkpoint.parameters);
  reading(checkpoint.origin.path, [&] {
    join_gates(checkpoint.parameters);
    join_sections(checkpoint);
  });
  sort_as_registered(checkpoint.parameters);
  take_groups(checkpoint);
  checkpoint.set_extra("args", portable_args(args_of(checkpoint)));
  checkpoint.notes.add("gave the tensors of Megatron-FSDP the names that the model has");
}

}  // namespace reshard
