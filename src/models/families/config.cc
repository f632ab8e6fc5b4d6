#include "models/families/config.h"

#include "base/text.h"
#include "models/families/layer_keys.h"
#include "models/families/rope.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

constexpr std::string_view kTextSection = "text_config";

/// A multimodal model has its language model in a section, except in some files of transformers 4.
Settings text_section_of(const Settings& config) {
  return config.has(kTextSection) ? config.section(kTextSection) : config;
}

/// Gives the names that transformers has for a model's activation. The first is the one to write.
std::vector<std::string_view> activation_names(const Architecture& model) {
  if (model.has(Feature::kSquaredRelu)) return {"relu2"};
  if (model.has(Feature::kGeluGate)) return {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"};
  if (model.has(Feature::kGatedMlp)) return {"silu", "swish"};
  if (model.has_tanh_gelu == false) return {"gelu"};
  return {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"};
}

void read_activation(const Settings& config, std::string_view key, Architecture& model) {
  const std::string_view name = config.text(key);
  if (!model.features.has_any({Feature::kGatedMlp, Feature::kSquaredRelu}))
    model.has_tanh_gelu = name != "gelu";
  // The first Gemma says "gelu", and transformers takes that for the tanh form.
  if (model.has(Feature::kGeluGate) && key == "hidden_act" && name == "gelu") return;
  if (!name.empty() && std::ranges::count(activation_names(model), name) == 0)
    model.refused_settings.push_back(formatted("{} = {}", key, name));
}

int64_t size_in(const Settings& settings, const SizeKey& row, const Architecture& model) {
  if (row.fallback == SizeKey::kRequired) return settings.required_count(row.key);
  if (!settings.document().root.find(row.key)) return row.fallback;
  const int64_t count = settings.is_set(row.key) ? settings.required_count(row.key) : 0;
  return row.unit != nullptr ? count * model.*row.unit : count;
}

void find_refused(const Settings& settings, const ConfigKeys& keys, Architecture& model) {
  for (const auto& [key, usual] : keys.refused) {
    if (settings.has(key) && settings.is_set(key) != usual)
      model.refused_settings.push_back(formatted("{}{}", key, usual ? " = false" : ""));
  }
  for (const auto& [key, is_usual] : keys.checked) {
    if (settings.has(key) && !is_usual(settings.get(key)))
      model.refused_settings.push_back(formatted("{} with this value", key));
  }
  for (const auto& [key, usual] : keys.fixed) {
    if (settings.has(key) && settings.text(key) != usual)
      model.refused_settings.push_back(formatted("{} = {}", key, settings.text(key)));
  }
}

/// Sets the keys of a dict, of which the last value counts.
struct ConfigWriter {
  Arena& arena;
  const Architecture& model;
  Value config;

  void set(std::string_view key, Value value) { config = arena.with(config, key, value); }

  void write(const SizeKey& row) {
    const int64_t unit = row.unit != nullptr ? std::max<int64_t>(model.*row.unit, 1) : 1;
    if (model.*row.size > 0) {
      set(row.key, arena.integer(divide_up(model.*row.size, unit)));
    } else if (row.zero != SizeKey::Zero::kNothing) {
      set(row.key, row.zero == SizeKey::Zero::kZero ? arena.integer(0) : Value());
    }
  }

  void write(const NumberKey& row) {
    const std::optional<double> number = model.*row.number;
    if (row.number == &Architecture::query_scalar) {
      set(row.key, arena.integer(number > 0 ? static_cast<int64_t>(*number) : model.head_size));
    } else if (number) {
      set(row.key, *number != 0 ? arena.real(*number) : Value());
    }
  }
};

}  // namespace

Architecture read_keys(const Settings& settings, const ConfigKeys& keys, Features features) {
  Architecture model{.features = features, .source = settings.where()};
  for (const SizeKey& row : keys.sizes) model.*row.size = size_in(settings, row, model);
  if (model.heads == 0) throw damaged("{}: it has no attention heads", settings.where());
  if (model.query_groups == 0) model.query_groups = model.heads;
  if (model.head_size == 0) model.head_size = model.hidden_size / model.heads;
  for (const auto& [key, number, fallback] : keys.numbers)
    model.*number =
        settings.document().root.find(key) ? settings.number(key).value_or(0) : fallback;
  for (const auto& [key, feature, fallback, is_negated] : keys.features)
    model.features.set(feature,
                       (settings.has(key) ? settings.is_set(key) : fallback) != is_negated);
  model.scores_per_group = keys.scores_per_group;
  if (keys.has_topk_method && settings.text("topk_method") != "group_limited_greedy")
    model.expert_groups = 1;
  reading(settings.where(), [&] {
    find_refused(settings, keys, model);
    read_layer_keys(settings, keys, model);
  });
  model.normalize();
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
  const Settings text = text_section_of(config);
  Architecture model = read_keys(text, family.keys, family.required);
  model.vocabulary = text.count("vocab_size");
  model.is_tied = ties_head(config.document().root);
  if (model.has(Feature::kRotaryPositions))
    reading(config.where(), [&] { read_rope(text, family.keys, model); });
  // transformers gives these norms their default, whatever the others have.
  if (model.has(Feature::kLatentAttention)) model.latent_norm_epsilon = 1e-6;
  read_activation(text, family.keys.activation, model);
  if (config.is_set("quantization_config"))
    model.refused_settings.emplace_back("quantization_config");
  return model;
}

Document config_for(const ModelFamily& family, const Architecture& model) {
  const ConfigKeys& keys = family.keys;
  const auto arena = std::make_shared<Arena>();
  ConfigWriter writer{
      *arena, model,
      arena->dict({{"architectures", arena->list({arena->string(family.class_name)})},
                   {"model_type", arena->string(family.model_type)},
                   {"vocab_size", arena->integer(model.vocabulary_rows)},
                   {"tie_word_embeddings", Arena::boolean(model.is_tied)}})};
  for (const SizeKey& row : keys.sizes) writer.write(row);
  for (const NumberKey& row : keys.numbers) writer.write(row);
  for (const FeatureKey& row : keys.features)
    writer.set(row.key, Arena::boolean(model.has(row.feature) != row.is_negated));
  for (const auto& [key, text] : keys.fixed) writer.set(key, arena->string(text));
  for (const auto& [key, number] : keys.written) writer.set(key, arena->real(number));
  if (keys.has_topk_method)
    writer.set("topk_method",
               arena->string(model.expert_groups > 1 ? "group_limited_greedy" : "greedy"));
  writer.set(keys.activation,
             arena->string(activation_names(
                 {.features = family.required, .has_tanh_gelu = model.has_tanh_gelu})[0]));
  if (family.required.has(Feature::kHybrid) == model.has(Feature::kHybrid))
    write_layer_keys(model, keys, *arena, writer.config);
  if (family.required.has(Feature::kRotaryPositions))
    write_rope(model, keys, *arena, writer.config);
  return {arena, writer.config};
}

std::optional<Document> corrected_config(const Settings& config, const Architecture& model,
                                         Notes& notes) {
  const ConfigKeys& keys = family_in_config(config).keys;
  const Architecture described = architecture_in_config(config);
  const auto arena = std::make_shared<Arena>();
  const Value given = arena->retain(text_section_of(config).document());
  ConfigWriter writer{*arena, model, given};
  if (described.vocabulary != model.vocabulary_rows)
    writer.set("vocab_size", arena->integer(model.vocabulary_rows));
  if (described.has_tanh_gelu != model.has_tanh_gelu) {
    const std::string_view activation = activation_names(model)[0];
    writer.set(keys.activation, arena->string(activation));
    notes.add(formatted("set {} to {}, which the run used", keys.activation, activation));
  }
  for (const SizeKey& row : keys.sizes) {
    if (row.size != &Architecture::mtp_layers || described.mtp_layers == model.mtp_layers) continue;
    writer.set(row.key, arena->integer(model.mtp_layers));
    notes.add(formatted("set {} to {}, as many as the run has", row.key, model.mtp_layers));
  }
  if (writer.config.identity() == given.identity()) return std::nullopt;
  if (!config.has(kTextSection)) return Document{arena, writer.config};
  return Document{arena, arena->with(config.document().root, kTextSection, writer.config)};
}

}  // namespace reshard
