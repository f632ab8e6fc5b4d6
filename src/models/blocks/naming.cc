#include "models/blocks/naming.h"

#include "base/text.h"
#include "models/blocks/blocks.h"
#include "state/parameters.h"

namespace reshard {
namespace {

void transpose_layers(std::vector<Parameter>& parameters) {
  for (Parameter& parameter : parameters) {
    if (parameter.name.starts_with("model.layers.") && shape_of(parameter).size() == 2)
      parameter = transformed(parameter, [](const Tensor& one) { return one.permute({1, 0}); });
  }
}

/// The fused module is named after its members, as in "gate_proj+up_proj".
Fusion fusion_of(const Module& module, const Architecture& model) {
  Fusion fusion{.groups = module.groups != nullptr ? model.*module.groups : 1};
  for (const Projection& projection : module.projections_with(model.features)) {
    const int64_t count = module.groups != nullptr ? model.*projection.rows.count : 1;
    if (count % fusion.groups != 0)
      throw damaged("{}: {} heads cannot form {} groups", model.source, count, fusion.groups);
    fusion.module += formatted("{}{}", fusion.members.empty() ? "" : "+", projection.name);
    fusion.members.push_back({std::string(projection.name), count / fusion.groups});
  }
  return fusion;
}

std::optional<std::string> rewritten(std::string_view name, std::string_view from, std::string to) {
  const auto numbers = match_numbered(from, name);
  if (!numbers) return std::nullopt;
  for (const int64_t number : *numbers) to = replaced(to, "#", std::to_string(number));
  return to;
}

}  // namespace

void Naming::to_common(std::vector<Parameter>& parameters) const {
  for (Parameter& parameter : parameters) {
    const std::string& name = parameter.name;
    const std::string_view missing = name.starts_with(optional_prefix) ? "" : optional_prefix;
    parameter.name = names.forward(std::string(missing) + name).value_or(name);
  }
  if (is_transposed) transpose_layers(parameters);
  for (const Fusion& fusion : fusions) fusion.take_apart(parameters);
}

void Naming::from_common(std::vector<Parameter>& parameters) const {
  for (const Fusion& fusion : fusions) fusion.put_together(parameters);
  if (is_transposed) transpose_layers(parameters);
  for (Parameter& parameter : parameters)
    parameter.name = names.backward(parameter.name).value_or(parameter.name);
}

Naming megatron_naming(const Architecture& model) {
  Naming naming;
  for (const Block& block : all_blocks()) {
    if (block.needs.has(Feature::kUntranslated)) continue;
    for (const Module& module : block.modules) {
      Fusion fusion = fusion_of(module, model);
      naming.names.add(block.megatron_name(module.name) + ".@",
                       block.common_name(fusion.module) + ".@");
      if (fusion.members.size() > 1) naming.fusions.push_back(std::move(fusion));
    }
  }
  return naming;
}

NameMap::NameMap(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs) {
  for (const auto& [left, right] : pairs) add(left, right);
}

void NameMap::add(std::string_view left, std::string_view right) {
  for (const std::string_view leaf : {"weight", "bias"})
    pairs_.emplace_back(replaced(left, "@", leaf), replaced(right, "@", leaf));
}

std::optional<std::string> NameMap::forward(std::string_view name) const {
  for (const auto& [left, right] : pairs_) {
    if (auto result = rewritten(name, left, right)) return result;
  }
  return std::nullopt;
}

std::optional<std::string> NameMap::backward(std::string_view name) const {
  for (const auto& [left, right] : pairs_) {
    if (auto result = rewritten(name, right, left)) return result;
  }
  return std::nullopt;
}

}  // namespace reshard
