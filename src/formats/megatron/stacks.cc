#include "formats/megatron/stacks.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "base/text.h"
#include "models/blocks/blocks.h"
#include "models/megatron/names.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr const char* kStackingTemplate = "stacks_layers";
constexpr const char* kTowerStackingTemplate = "stacks_tower";
/// The lists of modules that may be stacked.
constexpr auto kLists = std::to_array<std::string_view>({"layers.", "deepstack_merger_list."});
constexpr std::string_view kStackedExperts = ".experts.experts.";

/// If `name` is that of a stack, the name of its members, with the number still to be filled in.
std::optional<Numbered> member_name(const std::string& name) {
  for (const std::string_view list : kLists) {
    const size_t at = name.find(list);
    if (at == std::string::npos) continue;
    const size_t end = at + list.size();
    if (end < name.size() && std::isdigit(static_cast<uint8_t>(name[end])) == 0)
      return Numbered{name.substr(0, end), 0, name.substr(end - 1)};
  }
  const size_t at = name.find(kStackedExperts);
  if (at == std::string::npos) return std::nullopt;
  return Numbered{name.substr(0, at) + ".experts.local_experts.", 0,
                  name.substr(at + kStackedExperts.size() - 1)};
}

/// Finds the number of a layer of a vision tower that is made of Megatron's modules.
std::optional<Numbered> tower_layer_in(std::string_view name) {
  constexpr std::string_view kDecoder = "vision_model.decoder.";
  for (const std::string_view list : kLists) {
    const std::string prefix = formatted("{}{}", kDecoder, list);
    if (const std::optional<InStack> own = in_stack(prefix, name))
      return Numbered{prefix, own->layer, formatted(".{}", own->rest)};
  }
  return std::nullopt;
}

Tensor along_new_axis(std::span<const Tensor> tensors) {
  std::vector<Tensor> rows;
  for (const Tensor& tensor : tensors) {
    Dims shape = tensor.shape();
    shape.insert(shape.begin(), 1);
    rows.push_back(tensor.reshape(std::move(shape)));
  }
  return Tensor::concatenate(rows, 0);
}

/// `find` gives the number to stack by, and `name_for` the name of the stack.
std::vector<Stack> stack_by(std::vector<Stack> entries,
                            std::optional<Numbered> (*find)(std::string_view),
                            std::string (*name_for)(const Numbered&)) {
  std::vector<Stack> stacks;
  std::map<std::string, std::map<int64_t, Parameter>> members;
  for (Stack& entry : entries) {
    if (const std::optional<Numbered> number = find(entry.parameter.name)) {
      std::map<int64_t, Parameter>& of_stack = members[name_for(*number)];
      of_stack.emplace(number->number, entry.parameter);
      if (of_stack.size() > 1) continue;
      entry.parameter.name = name_for(*number);
    }
    stacks.push_back(std::move(entry));
  }
  for (Stack& entry : stacks) {
    const auto of_stack = members.extract(entry.parameter.name);
    if (!of_stack) continue;
    std::vector<Parameter> in_order;
    for (const auto& [number, member] : of_stack.mapped()) {
      if (number != std::ssize(in_order))
        throw Malformed("'{}' lacks number {}", of_stack.key(), in_order.size());
      in_order.push_back(member);
    }
    entry.parameter = combined(in_order, along_new_axis);
    entry.parameter.name = of_stack.key();
    entry.axes.insert(entry.axes.begin(), std::ssize(in_order));
  }
  return stacks;
}

}  // namespace

void unstack(const Parameter& stored, std::vector<Parameter>& parameters) {
  const std::optional<Numbered> name = member_name(stored.name);
  const Dims& shape = shape_of(stored);
  if (!name || shape.empty() || numel_of(shape) == 0) {
    parameters.push_back(stored);
    return;
  }
  constexpr int64_t kLargestStack = 1 << 16;
  if (shape[0] > kLargestStack) throw Malformed("'{}' stacks {} tensors", stored.name, shape[0]);
  for (int64_t i = 0; i < shape[0]; ++i) {
    Parameter member = transformed(stored, [&](const Tensor& tensor) {
      return tensor.narrow(0, i, 1).reshape({shape.begin() + 1, shape.end()});
    });
    member.name = name->with(i);
    unstack(member, parameters);
  }
}

void remember_stacking(std::span<const Parameter> stored, Checkpoint& checkpoint) {
  for (const auto& [key, find] :
       {std::pair(kStackingTemplate, &layer_in), {kTowerStackingTemplate, &tower_layer_in}}) {
    const bool has_numbers = std::ranges::any_of(
        stored, [&](const Parameter& one) { return find(one.name).has_value(); });
    checkpoint.templates[key] = {.root = Arena::boolean(!has_numbers)};
  }
}

bool stacks_tower(const Checkpoint& checkpoint) {
  const auto found = checkpoint.templates.find(kTowerStackingTemplate);
  return found == checkpoint.templates.end() || found->second.root.boolean();
}

std::optional<bool> had_stacked_layers(const Checkpoint& checkpoint) {
  const auto found = checkpoint.templates.find(kStackingTemplate);
  return found != checkpoint.templates.end() ? std::optional(found->second.root.boolean())
                                             : std::nullopt;
}

std::vector<Stack> stack(std::span<const Parameter> parameters, bool stacks_layers,
                         bool stacks_tower) {
  std::vector<Stack> stacks;
  for (const Parameter& parameter : parameters) stacks.push_back({parameter});
  stacks = stack_by(std::move(stacks), expert_in, [](const Numbered& expert) {
    return replaced(expert.prefix, ".experts.local_experts.", kStackedExperts) +
           expert.suffix.substr(1);
  });
  const auto without_number = [](const Numbered& layer) {
    return layer.prefix + layer.suffix.substr(1);
  };
  if (stacks_layers) stacks = stack_by(std::move(stacks), layer_in, without_number);
  if (stacks_tower) stacks = stack_by(std::move(stacks), tower_layer_in, without_number);
  return stacks;
}

}  // namespace reshard
