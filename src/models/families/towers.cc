#include "models/families/towers.h"

#include <map>

#include "base/text.h"
#include "models/blocks/fusion.h"
#include "state/parameters.h"

namespace reshard {
namespace {

/// Megatron's names are on the left.
const NameMap& names_of(Tower tower) {
  static const NameMap copied{{"visual.*", "visual.*"}, {"visual.*", "model.visual.*"}};
  static const NameMap rebuilt = [] {
    NameMap names{{"vision_model.patch_embed.proj.@", "model.visual.patch_embed.proj.@"},
                  {"vision_model.pos_embed.@", "model.visual.pos_embed.@"}};
    for (const auto& [own, other] : {std::pair("self_attention.linear_qkv.layer_norm_", "norm1"),
                                     {"self_attention.linear_qkv.", "attn.qkv"},
                                     {"self_attention.linear_proj.", "attn.proj"},
                                     {"mlp.linear_fc1.layer_norm_", "norm2"},
                                     {"mlp.linear_fc1.", "mlp.linear_fc1"},
                                     {"mlp.linear_fc2.", "mlp.linear_fc2"}}) {
      names.add(formatted("vision_model.decoder.layers.#.{}@", own),
                formatted("model.visual.blocks.#.{}.@", other));
    }
    for (const auto& [own, other] : {std::pair("patch_norm", "norm"),
                                     {"linear_fc1", "linear_fc1"},
                                     {"linear_fc2", "linear_fc2"}}) {
      names.add(formatted("vision_model.merger.{}.@", own),
                formatted("model.visual.merger.{}.@", other));
      names.add(formatted("vision_model.decoder.deepstack_merger_list.#.{}.@", own),
                formatted("model.visual.deepstack_merger_list.#.{}.@", other));
    }
    return names;
  }();
  return tower == Tower::kCopied ? copied : rebuilt;
}

/// Each block of the tower must have as many tensors as the first.
void require_every_block(const Settings& vision, std::span<const Parameter> parameters) {
  std::map<int64_t, int64_t> counts;
  for (const Parameter& parameter : parameters) {
    const std::string name = replaced(parameter.name, "model.visual.", "visual.");
    if (const std::optional<InStack> own = in_stack("visual.blocks.", name)) ++counts[own->layer];
  }
  const int64_t depth = vision.count("depth").value_or(std::ssize(counts));
  if (std::ssize(counts) != depth)
    throw Malformed("its tower has {}, and the config {}", counted(std::ssize(counts), "block"),
                    depth);
  for (int64_t block = 0; block < depth; ++block) {
    if (counts[block] != counts[0]) throw Malformed("block {} of its tower lacks tensors", block);
  }
}

void translate_tower(Tower tower, const Settings& config, bool is_to_megatron,
                     std::vector<Parameter>& parameters) {
  const Settings vision = config.section("vision_config");
  if (is_to_megatron) require_every_block(vision, parameters);
  std::vector<std::string> unknown;
  for (Parameter& parameter : parameters) {
    const std::optional<std::string> name = is_to_megatron
                                                ? names_of(tower).backward(parameter.name)
                                                : names_of(tower).forward(parameter.name);
    if (!name) {
      unknown.push_back(formatted("'{}' has no counterpart", parameter.name));
      continue;
    }
    // transformers has all queries, all keys and all values. Megatron has them head by head.
    if (contains(is_to_megatron ? parameter.name : *name, ".attn.qkv.") &&
        tower == Tower::kRebuilt) {
      const int64_t heads = vision.count("num_heads").value_or(16);
      Dims axes{heads, 3, shape_of(parameter).at(0) / 3 / heads};
      if (is_to_megatron) std::swap(axes[0], axes[1]);
      parameter = with_rows_permuted(parameter, axes, {1, 0, 2});
    }
    parameter.name = *name;
  }
  if (!unknown.empty()) {
    throw unsupported("the tower is not that of the model that {} describes:", config.where())
        .with_details(unknown);
  }
  if (!is_to_megatron) require_every_block(vision, parameters);
}

}  // namespace

std::vector<Parameter> take_tower(std::vector<Parameter>& parameters) {
  std::vector<Parameter> tower;
  for (Parameter& one : std::exchange(parameters, {})) {
    const std::string_view name = one.name;
    const bool is_of_tower = name.starts_with("visual.") || name.starts_with("model.visual.") ||
                             name.starts_with("vision_model.");
    (is_of_tower ? tower : parameters).push_back(std::move(one));
  }
  return tower;
}

void tower_to_transformers(Tower tower, const Settings& config,
                           std::vector<Parameter>& parameters) {
  translate_tower(tower, config, /*is_to_megatron=*/false, parameters);
}

void tower_to_megatron(Tower tower, const Settings& config, std::vector<Parameter>& parameters) {
  translate_tower(tower, config, /*is_to_megatron=*/true, parameters);
}

}  // namespace reshard
