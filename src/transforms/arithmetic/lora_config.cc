#include "transforms/arithmetic/lora_config.h"

#include <cmath>

#include "base/text.h"

namespace reshard {
namespace {

/// The fields that a merge follows.
bool is_handled_field(std::string_view field) {
  return is_one_of(field, {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "use_dora",
                           "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias",
                           "modules_to_save", "trainable_token_indices", "target_modules",
                           "target_parameters", "ensure_weight_tying", "init_lora_weights"});
}

/// The fields that matter only for training, or whose effect the saved tensors show.
bool is_harmless_field(std::string_view field) {
  return is_one_of(
      field, {"auto_mapping", "peft_version", "base_model_name_or_path", "revision",
              "inference_mode", "exclude_modules", "lora_dropout", "bias", "layers_to_transform",
              "layers_pattern", "megatron_core", "loftq_config", "eva_config", "corda_config",
              "astra_config", "lora_ga_config", "qalora_group_size", "runtime_config"});
}

/// Some ways to start an adapter take its first values out of the base's weights.
bool changes_base(std::string_view start) {
  return std::ranges::any_of(std::array{"pissa", "olora", "corda", "loftq", "lora_ga", "astra"},
                             [&](const char* name) { return lowercase(start).starts_with(name); });
}

/// The texts in the list under `key`. Anything but a list has none.
std::vector<std::string_view> texts_in(const Settings& settings, std::string_view key) {
  const Value list = settings.get(key);
  if (!list.is_sequence()) return {};
  return reading(formatted("{}: {}", settings.where(), key),
                 [&] { return mapped(list.items(), &Value::text); });
}

/// Whether one of `ends` is the name, or all of it after a dot.
bool ends_in_any(std::string_view name, const std::set<std::string_view>& ends) {
  while (!ends.contains(name)) {
    if (!contains(name, ".")) return false;
    name.remove_prefix(name.find('.') + 1);
  }
  return true;
}

/// peft ties modules only under these two names. The setting is a list, or a regular expression.
bool names_tied_module(const Settings& settings, std::string_view key) {
  return std::ranges::any_of(std::array{"embed_tokens", "lm_head"}, [&](const char* tied) {
    if (settings.get(key).is(Value::Kind::kString)) {
      return reading(settings.where(), [&] {
        return ModulePatterns(std::array{settings.text(key)}).find(tied).has_value();
      });
    }
    return std::ranges::any_of(texts_in(settings, key), [&](std::string_view name) {
      return ends_in_component(name, tied);
    });
  });
}

}  // namespace

LoraConfig::LoraConfig(Settings settings, std::span<const std::string> ignored, bool has_own_base)
    : settings_(std::move(settings)) {
  if (settings_.text("peft_type") != "LORA") {
    throw unsupported("{}: only LoRA can be merged, and its peft_type is '{}'", settings_.where(),
                      settings_.text("peft_type"));
  }
  const auto is_ignored = [&](std::string_view field) {
    return std::ranges::count(ignored, field) > 0;
  };
  for (const auto& [key, value] : settings_.document().root.fields()) {
    const std::string_view field = key.text();
    if (!is_truthy(value) || is_handled_field(field) || is_harmless_field(field) ||
        is_ignored(field))
      continue;
    throw unsupported("{}: it sets {}, with which the adapter cannot be merged", settings_.where(),
                      field)
        .with_hint(message("if that does not change what the adapter computes, pass {}",
                           option::kIgnoreSetting(std::string(field))));
  }
  index_names();
  const std::string_view start = settings_.text("init_lora_weights");
  if (is_one_of(lowercase(start), {"", "gaussian", "eva", "orthogonal"}) ||
      (has_own_base && changes_base(start)) || is_ignored("init_lora_weights"))
    return;
  throw unsupported("{}: init_lora_weights is '{}', which {} the base's weights before training",
                    settings_.where(), start, changes_base(start) ? "changes" : "may change")
      .with_hint(message("if {} names the base as it was after that, pass {}", option::kLike,
                         option::kIgnoreSetting("init_lora_weights")));
}

void LoraConfig::index_names() {
  const auto patterns_in = [&](std::string_view key) {
    const auto pattern_of = [](const Pair& pair) { return pair.key.text(); };
    return reading(formatted("{}: {}", settings_.where(), key),
                   [&] { return ModulePatterns(mapped(settings_.get(key).fields(), pattern_of)); });
  };
  rank_patterns_ = patterns_in("rank_pattern");
  alpha_patterns_ = patterns_in("alpha_pattern");
  for (const std::string_view name : texts_in(settings_, "target_modules")) modules_.insert(name);
  for (const std::string_view name : texts_in(settings_, "target_parameters"))
    parameters_.insert(name);
  // Each tensor is compared with each entry of these two.
  constexpr size_t kMostEntries = 10'000;
  const std::vector<std::string_view> saved = texts_in(settings_, "modules_to_save");
  if (saved.size() > kMostEntries ||
      settings_.get("trainable_token_indices").fields().size() > kMostEntries) {
    throw unsupported("{}: {} names more than the limit of {} modules", settings_.where(),
                      saved.size() > kMostEntries ? "modules_to_save" : "trainable_token_indices",
                      kMostEntries);
  }
  saved_whole_ = mapped(saved, [](std::string_view end) { return formatted("{}.", end); });
  if (!settings_.is_set("ensure_weight_tying")) return;
  ties_copies_ =
      settings_.is_set("modules_to_tie") || names_tied_module(settings_, "modules_to_save");
  ties_factors_ = !ties_copies_ && (settings_.is_set("target_modules_to_tie") ||
                                    names_tied_module(settings_, "target_modules"));
}

Settings LoraConfig::setting_for(const std::string& target, const ModulePatterns& patterns,
                                 std::string_view patterns_key, std::string_view key) const {
  const auto arena = std::make_shared<Arena>();
  const Value root = arena->retain(settings_.document());
  const auto position = reading(settings_.where(), [&] { return patterns.find(target); });
  const Value found = position ? root.get(patterns_key).fields()[*position].value : root.get(key);
  return {{arena, arena->dict({{key, found}})}, settings_.where()};
}

int64_t LoraConfig::rank_of(const std::string& target) const {
  return setting_for(target, rank_patterns_, "rank_pattern", "r").required_count("r");
}

double LoraConfig::scale_of(const std::string& target) const {
  const std::optional<double> alpha =
      setting_for(target, alpha_patterns_, "alpha_pattern", "lora_alpha").number("lora_alpha");
  if (!alpha || !std::isfinite(*alpha))
    throw damaged("{}: it has no lora_alpha", settings_.where());
  const auto rank = static_cast<double>(rank_of(target));
  return *alpha / (settings_.is_set("use_rslora") ? std::sqrt(rank) : rank);
}

bool LoraConfig::targets_parameter(std::string_view name) const {
  return ends_in_any(name, parameters_);
}

bool LoraConfig::surely_targets(std::string_view module) const {
  return !settings_.has("layers_to_transform") && !settings_.is_set("exclude_modules") &&
         !saves_whole(module) && ends_in_any(module, modules_);
}

bool LoraConfig::saves_whole(std::string_view name) const {
  return std::ranges::any_of(saved_whole_, std::bind_front(contains, formatted("{}.", name)));
}

std::string_view LoraConfig::class_ending() const {
  const std::string_view task = settings_.text("task_type");
  if (task == "SEQ_CLS") return "ForSequenceClassification";
  if (task == "TOKEN_CLS") return "ForTokenClassification";
  return task == "QUESTION_ANS" ? "ForQuestionAnswering" : "";
}

Dims LoraConfig::tokens_of(std::string_view module) const {
  return reading(settings_.where(), [&] {
    const Value tokens = settings_.get("trainable_token_indices");
    if (tokens.is_sequence()) return tokens.dims();
    for (const auto& [end, indices] : tokens.fields()) {
      if (module.ends_with(end.text())) return indices.dims();
    }
    // A tied head has the tokens of the embedding.
    if (tokens.fields().size() == 1) return tokens.fields()[0].value.dims();
    throw Malformed("trainable_token_indices has no tokens for '{}'", module);
  });
}

}  // namespace reshard
