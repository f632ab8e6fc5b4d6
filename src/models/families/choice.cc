#include "models/families/choice.h"

#include "base/text.h"

namespace reshard {
namespace {

/// Lists the features with tensors that the model has and the family lacks, or the reverse.
Discrepancies blocks_unlike(const ModelFamily& family, const Architecture& described,
                            const Architecture& model) {
  using enum Feature;
  const Features of_experts{kExpertBias, kSharedExpert, kSharedExpertGate};
  Discrepancies found;
  for (const auto& [feature, description, setting, shows_in_tensors] : distinguishing_features()) {
    const auto key = std::ranges::find(family.keys.features, feature, &FeatureKey::feature);
    const bool is_chosen_by_key = key != family.keys.features.end();
    const bool is_free = family.optional.has(feature) && !is_chosen_by_key;
    if (!shows_in_tensors || is_free || described.has(feature) == model.has(feature) ||
        (of_experts.has(feature) && !model.has(kExperts)))
      continue;
    found.push_back({.line = formatted("the model {} {} ({}), unlike {}{}",
                                       model.has(feature) ? "has" : "lacks", description, setting,
                                       described.source,
                                       is_chosen_by_key ? formatted(" by its {}", key->key) : "")});
  }
  return found;
}

Discrepancies layer_discrepancies(const ModelFamily& family, const Architecture& described,
                                  const Architecture& model) {
  Discrepancies found;
  const auto compare = [&](std::string_view what, const std::string& own,
                           const std::string& other) {
    if (own == other) return;
    found.push_back({.line = formatted("{}: {} in the tensors, but {} in {}", what, own, other,
                                       described.source)});
  };
  if (model.has(Feature::kHybrid)) {
    compare("pattern of layers", model.pattern, described.pattern);
  } else {
    if (model.has(Feature::kExperts))
      compare("layers without experts (moe_layer_freq)", to_string(model.dense_layers),
              to_string(described.dense_layers));
    compare("layers with a delta net (linear_attention_freq)", to_string(model.delta_layers),
            to_string(described.delta_layers));
  }
  if (model.mtp_layers > family.most_mtp_layers)
    compare("layers in 'mtp.*' (mtp_num_layers)", std::to_string(model.mtp_layers),
            formatted("at most {}", family.most_mtp_layers));
  return found;
}

/// Weighs a block that does not fit as more than any setting.
size_t distance_of(const Discrepancies& discrepancies) {
  const auto is_of_tensors = [](const Discrepancy& one) { return one.setting.empty(); };
  return discrepancies.size() + (2 * std::ranges::count_if(discrepancies, is_of_tensors));
}

}  // namespace

Discrepancies block_discrepancies(const Settings& config, const Architecture& model) {
  const ModelFamily& family = family_in_config(config);
  Architecture described = architecture_in_config(config);
  described.source = formatted("model_type {}", family.model_type);
  return blocks_unlike(family, described, model);
}

Discrepancies discrepancies_with(const Settings& config, const Architecture& model) {
  const ModelFamily& family = family_in_config(config);
  const Architecture described = architecture_in_config(config);
  Discrepancies found = block_discrepancies(config, model);
  if (found.empty()) found = layer_discrepancies(family, described, model);
  append(found, differences(model, described));
  return found;
}

const ModelFamily& family_for(Architecture model, std::span<const std::string> ignored) {
  // Whatever the factor of Llama 3's scaling is, it rules out no family.
  if (!model.rope_scaling) model.rope_scaling = 1;
  const ModelFamily* tolerable = nullptr;
  const ModelFamily* closest = nullptr;
  Discrepancies fewest;
  for (const ModelFamily& family : all_families()) {
    if (family.class_name.empty() ||
        (family.required.has(Feature::kHybrid) && !model.has(Feature::kHybrid)))
      continue;
    Discrepancies found = discrepancies_with(
        {config_for(family, model), formatted("a {}", family.model_type)}, model);
    if (found.empty()) return family;
    if (tolerable == nullptr && heeded(found, ignored).empty()) tolerable = &family;
    if (closest != nullptr && distance_of(found) >= distance_of(fewest)) continue;
    closest = &family;
    fewest = std::move(found);
  }
  if (tolerable != nullptr) return *tolerable;
  throw unsupported(
      "{}: none of the architectures that are translated fits, and the closest is {}:",
      model.source, closest->model_type)
      .with_details(heeded(fewest, ignored))
      .with_hint(hint_for(fewest, model));
}

void require_recorded_settings(const Architecture& model) {
  using enum Feature;
  const bool is_rotary = model.has(kRotaryPositions);
  const std::vector<std::pair<bool, std::string_view>> gaps{
      {model.has(kExperts) && model.experts_per_token == 0, "the experts for each token"},
      {!model.norm_epsilon, "the norms' epsilon"},
      {!model.features.has_any({kGatedMlp, kSquaredRelu}) && !model.has_tanh_gelu,
       "the activation"},
      {is_rotary && !model.rope_base, "the rotary base"},
      {is_rotary && !model.rope_scaling, "the factor behind use_scaled_rope"}};
  for (const auto& [is_missing, what] : gaps) {
    if (!is_missing) continue;
    throw ambiguous("{}: it does not record {}", model.source, what)
        .with_hint(
            message("pass {} with a folder that has the model's config.json", option::kLike));
  }
}

Message hint_for(const Discrepancies& discrepancies, const Architecture& model) {
  if (std::ranges::none_of(discrepancies, &std::string_view::empty, &Discrepancy::setting)) {
    return message("if you accept such a difference, pass {} with the setting's name",
                   option::kIgnoreSetting);
  }
  if (model.mtp_layers == 0) return "";
  return message("{} leaves multi-token prediction out", option::kExclude("*mtp.*"));
}

}  // namespace reshard
