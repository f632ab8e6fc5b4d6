#include "models/families/config.h"

#include "base/text.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

/// Megatron takes only the factor of Llama 3's scaling, and has these values built in.
constexpr auto kLlama3Scaling = std::to_array<std::pair<std::string_view, double>>(
    {{"low_freq_factor", 1}, {"high_freq_factor", 4}});
constexpr int64_t kLlama3Positions = 8192;

/// transformers 5 keeps in rope_parameters what 4 has in rope_theta and rope_scaling.
void read_rope(const Settings& config, double default_base, Architecture& model) {
  const char* key = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Settings rope = config.section(key);
  model.rope_base = default_base;
  for (const Settings& place : {config, config.section("rope_parameters"), rope}) {
    if (place.has("rope_theta")) model.rope_base = place.number("rope_theta");
  }
  const std::string_view kind = rope.text(rope.has("rope_type") ? "rope_type" : "type");
  const auto is_usual = [&](const auto& fixed) { return rope.number(fixed.first) == fixed.second; };
  if (is_one_of(kind, {"", "default"})) {
    model.rope_scaling = 1;
  } else if (kind == "llama3" && std::ranges::all_of(kLlama3Scaling, is_usual) &&
             rope.count("original_max_position_embeddings") == kLlama3Positions) {
    model.rope_scaling = rope.number("factor");
  } else {
    model.refused_settings.push_back(formatted("{} of type {} with these values", key, kind));
  }
  for (const Settings* place : {&config, &rope}) {
    if (place->number("partial_rotary_factor").value_or(1) != 1)
      model.refused_settings.emplace_back("partial_rotary_factor");
  }
}

void read_activation(const Settings& config, Architecture& model) {
  const bool is_gated = model.has(Feature::kGatedMlp);
  const char* key = is_gated ? "hidden_act" : "activation_function";
  const std::string_view name = config.text(key);
  if (!is_gated)
    model.has_tanh_gelu = is_one_of(name, {"", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  if (is_gated ? !is_one_of(name, {"", "silu", "swish"}) : name != "gelu" && !*model.has_tanh_gelu)
    model.refused_settings.push_back(formatted("{} = {}", key, name));
}

/// Gives a setting that config.json needs, and throws if the source does not record it.
template <typename T>
T recorded(const std::optional<T>& setting, std::string_view what, const Architecture& model) {
  if (setting) return *setting;
  throw ambiguous("{}: it does not record {}", model.source, what)
      .with_hint(message("pass {} with a folder that has the model's config.json", option::kLike));
}

/// This uses the spelling of transformers 4, which 5 reads too.
void write_rope(const Architecture& model, Arena& arena, Value config) {
  arena.insert(config, "rope_theta",
               arena.real(recorded(model.rope_base, "the rotary base", model)));
  const double factor = recorded(model.rope_scaling, "the factor behind use_scaled_rope", model);
  if (factor == 1) return;
  const Value scaling =
      arena.dict({{"rope_type", arena.string("llama3")},
                  {"factor", arena.real(factor)},
                  {"original_max_position_embeddings", arena.integer(kLlama3Positions)}});
  for (const auto& [key, value] : kLlama3Scaling) arena.insert(scaling, key, arena.real(value));
  arena.insert(config, "rope_scaling", scaling);
}

}  // namespace

Architecture read_keys(const Settings& settings, const ConfigKeys& keys, Features features) {
  Architecture model{.features = features, .source = settings.where()};
  for (const auto& [key, size, fallback] : keys.sizes) {
    model.*size = fallback == SizeKey::kRequired ? settings.required_count(key)
                                                 : settings.count(key).value_or(fallback);
  }
  if (model.query_groups == 0) model.query_groups = model.heads;
  if (model.head_size == 0) model.head_size = model.hidden_size / model.heads;
  model.norm_epsilon = settings.number(keys.norm_epsilon.first).value_or(keys.norm_epsilon.second);
  for (const auto& [key, feature, is_negated] : keys.features)
    model.features.set(feature, settings.is_set(key) != is_negated);
  for (const auto& [key, usual] : keys.refused) {
    if (settings.has(key) && settings.is_set(key) != usual)
      model.refused_settings.push_back(formatted("{}{}", key, usual ? " = false" : ""));
  }
  if (model.has(Feature::kRotaryPositions)) model.window = 0;
  // None means that there is no window, so only a key that is absent gets the default.
  if (keys.window) {
    model.window = settings.document().root.find("sliding_window")
                       ? settings.count("sliding_window").value_or(0)
                       : *keys.window;
  }
  return model;
}

const ModelFamily& family_in_config(const Settings& config) {
  if (const ModelFamily* family = find_family(config.text("model_type"))) return *family;
  std::vector<std::string> names;
  for (const ModelFamily& family : all_families()) names.emplace_back(family.model_type);
  throw unsupported("{}: its model_type is '{}', and names are translated only for {}",
                    config.where(), config.text("model_type"), join(names, ", "));
}

Architecture architecture_in_config(const Settings& config) {
  const ModelFamily& family = family_in_config(config);
  Architecture model = read_keys(config, family.keys, family.required);
  model.vocabulary = config.count("vocab_size");
  model.is_tied = ties_head(config.document().root);
  if (model.has(Feature::kRotaryPositions)) read_rope(config, family.keys.rope_base, model);
  read_activation(config, model);
  return model;
}

void require_features_of(const Settings& config, const Architecture& model) {
  const ModelFamily& family = family_in_config(config);
  if (!family.fits(model.features)) {
    throw usage_error("{}: its model_type is {}, but the weights are those of {}", config.where(),
                      family.model_type, family_for(model).model_type);
  }
  for (const auto& [key, feature, is_negated] : family.keys.features) {
    if ((config.is_set(key) != is_negated) == model.has(feature)) continue;
    throw usage_error("{}: its {} is {}, but the model {} {}", config.where(), key,
                      config.is_set(key), model.has(feature) ? "has" : "lacks",
                      Features{feature}.describe()[0]);
  }
}

Document config_for(const Architecture& model) {
  const ModelFamily& family = family_for(model);
  if (model.window > 0) {
    throw unsupported("{}: window_size is set, which only some architectures have", model.source)
        .with_hint(message("pass {} with a Mistral model that has the same sliding_window",
                           option::kLike));
  }
  if (model.has(Feature::kExperts) && model.experts_per_token == 0)
    recorded<int64_t>(std::nullopt, "the experts for each token", model);

  const auto arena = std::make_shared<Arena>();
  Value config = arena->dict({{"architectures", arena->list({arena->string(family.class_name)})},
                              {"model_type", arena->string(family.model_type)},
                              {"vocab_size", arena->integer(model.vocabulary_rows)},
                              {"tie_word_embeddings", Arena::boolean(model.is_tied)}});
  const auto set = [&](std::string_view key, Value value) {
    config = arena->with(config, key, value);
  };
  for (const SizeKey& row : family.keys.sizes) {
    if (model.*row.size > 0) set(row.key, arena->integer(model.*row.size));
  }
  set(family.keys.norm_epsilon.first,
      arena->real(recorded(model.norm_epsilon, "the norms' epsilon", model)));
  for (const auto& [key, feature, is_negated] : family.keys.features)
    set(key, Arena::boolean(model.has(feature) != is_negated));
  if (family.keys.window) set("sliding_window", {});
  if (family.optional.has(Feature::kDenseLayers))
    set("mlp_only_layers", arena->integers(model.dense_layers));
  if (model.has(Feature::kGatedMlp)) {
    set("hidden_act", arena->string("silu"));
  } else {
    const bool is_tanh = recorded(model.has_tanh_gelu, "the activation", model);
    set("activation_function", arena->string(is_tanh ? "gelu_new" : "gelu"));
  }
  if (model.has(Feature::kRotaryPositions)) write_rope(model, *arena, config);
  return {arena, config};
}

}  // namespace reshard
