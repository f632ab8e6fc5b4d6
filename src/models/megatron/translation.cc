#include "models/megatron/translation.h"

#include "base/text.h"
#include "models/blocks/naming.h"
#include "models/megatron/spelling.h"

namespace reshard {
namespace {

constexpr std::string_view kDecoderStack = "decoder.layers.";
constexpr std::string_view kLanguageModel = "language_model.";

/// Whether the model may have a block. Some blocks share their names, and these features decide
/// between them.
bool may_have(const Block& block, const Architecture& model) {
  using enum Feature;
  const auto rules_out = [&](Feature feature) {
    return model.has(feature) ? block.unless.has(feature) : block.needs.has(feature);
  };
  return std::ranges::none_of(
             std::array{kUntranslated, kLatentAttention, kValueHead, kHybrid, kSplitLayers},
             rules_out) &&
         (!block.needs.has(kDeltaNet) || model.linear_key_heads > 0);
}

Naming megatron_naming(const Architecture& model) {
  Naming naming{.layers = kDecoderStack, .mtp_layers = kMtpStack, .lists_all_names = true};
  for (const Block& block : all_blocks()) {
    if (!may_have(block, model)) continue;
    NameMap& names =
        block.is_in_layers() || block.is_around_mtp_layer() ? naming.in_layers : naming.names;
    for (const Module& module : block.modules) {
      const std::vector<Projection> projections = module.projections_with(model.features);
      std::string common(projections[0].name);
      if (projections.size() > 1) {
        // The fused module is named after its members, as in "gate_proj+up_proj".
        const auto members =
            mapped(projections, [](const Projection& one) { return replaced(one.name, ".@", ""); });
        const std::string fused = join(members, "+");
        if (std::ranges::count(naming.fusions, fused, &FusedModule::name) == 0)
          naming.fusions.push_back({fused, members, module.groups});
        common = fused + ".@";
      }
      names.add(block.megatron_name(module.name), block.common_name(common));
    }
  }
  // Mamba has these names for a norm that is not fused, and in earlier releases for its
  // convolution.
  naming.in_layers.add("norm.@", "input_layernorm.@");
  naming.in_layers.add("mixer.conv1d.@", "mamba.conv1d.@");
  return naming;
}

/// Where a layer counts as two, the second has these names.
bool is_of_second_half(std::string_view name_in_layer) {
  return name_in_layer.starts_with("mlp.") || name_in_layer.starts_with("pre_mlp_layernorm.");
}

}  // namespace

void megatron_to_common(std::vector<Parameter>& parameters, const Architecture& model) {
  spell_as_local(parameters);
  for (Parameter& parameter : parameters) {
    std::string& name = parameter.name;
    if (name.starts_with(kLanguageModel)) name.erase(0, kLanguageModel.size());
    if (const std::optional<InStack> step = in_stack(kMtpStack, name)) {
      name = formatted("{}{}.{}", kMtpStack, step->layer, in_any_layer(name).rest);
    } else if (const std::optional<InStack> own = in_stack(kDecoderStack, name);
               own && model.has(Feature::kSplitLayers)) {
      name = formatted("{}{}.{}", kDecoderStack, own->layer / 2, own->rest);
    }
  }
  megatron_naming(model).to_common(parameters, model);
}

void megatron_from_common(std::vector<Parameter>& parameters, const Architecture& model,
                          bool has_tower) {
  megatron_naming(model).from_common(parameters, model);
  const bool is_hybrid = model.features.has_any({Feature::kHybrid, Feature::kSplitLayers});
  for (Parameter& parameter : parameters) {
    std::string& name = parameter.name;
    if (const std::optional<InStack> step = in_stack(kMtpStack, name)) {
      const std::string_view module = step->rest.substr(0, step->rest.find('.'));
      if (!is_one_of(module, {"enorm", "hnorm", "eh_proj", "final_layernorm"})) {
        const int half = is_of_second_half(step->rest) ? 1 : 0;
        name = formatted("{}{}.{}{}{}", kMtpStack, step->layer, kMtpLayer,
                         is_hybrid ? formatted("layers.{}.", half) : "", step->rest);
      }
    } else if (const std::optional<InStack> own = in_stack(kDecoderStack, name);
               own && model.has(Feature::kSplitLayers)) {
      name = formatted("{}{}.{}", kDecoderStack,
                       (2 * own->layer) + (is_of_second_half(own->rest) ? 1 : 0), own->rest);
    }
    if (has_tower) name.insert(0, kLanguageModel);
  }
}

}  // namespace reshard
