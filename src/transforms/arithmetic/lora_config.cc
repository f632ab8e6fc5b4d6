#include "transforms/arithmetic/lora_config.h"

#include <cmath>
#include <regex>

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

std::vector<std::string_view> texts_in(Value list) {
  return list.is_sequence() ? mapped(list.items(), &Value::text) : std::vector<std::string_view>();
}

/// Matches as peft does: the pattern must match the whole name, or all of it after a dot.
bool matches_end(std::string_view pattern, const std::string& name) {
  constexpr size_t kLongest = 1000;
  if (pattern.find_first_of("\\^$*+?()[]{}|") == std::string_view::npos) {
    const size_t start = name.size() - pattern.size();
    return pattern.size() <= name.size() && (start == 0 || name[start - 1] == '.') &&
           std::ranges::equal(
               pattern, std::string_view(name).substr(start),
               [](char wanted, char found) { return wanted == '.' || wanted == found; });
  }
  if (pattern.size() > kLongest || name.size() > kLongest)
    throw Malformed("a pattern or a name has more than {} characters", kLongest);
  try {
    // This mode never backtracks, so no pattern can take exponential time.
    const auto mode = std::regex::ECMAScript | std::regex_constants::__polynomial;
    return std::regex_match(name, std::regex(formatted("(.*\\.)?({})", pattern), mode));
  } catch (const std::regex_error&) {
    throw Malformed("'{}' is not a regular expression that can be read", pattern);
  }
}

/// peft ties modules only under these two names. `names` is a list, or a regular expression.
bool names_tied_module(Value names) {
  return std::ranges::any_of(std::array{"embed_tokens", "lm_head"}, [&](const char* tied) {
    if (names.is(Value::Kind::kString)) return matches_end(names.text(), tied);
    return std::ranges::any_of(
        texts_in(names), [&](std::string_view name) { return ends_in_component(name, tied); });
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
  const std::string_view start = settings_.text("init_lora_weights");
  if (is_one_of(lowercase(start), {"", "gaussian", "eva", "orthogonal"}) ||
      (has_own_base && changes_base(start)) || is_ignored("init_lora_weights"))
    return;
  throw unsupported("{}: init_lora_weights is '{}', which {} the base's weights before training",
                    settings_.where(), start, changes_base(start) ? "changes" : "may change")
      .with_hint(message("if {} names the base as it was after that, pass {}", option::kLike,
                         option::kIgnoreSetting("init_lora_weights")));
}

Settings LoraConfig::setting_for(const std::string& target, std::string_view patterns,
                                 std::string_view key) const {
  const auto arena = std::make_shared<Arena>();
  Value found = arena->retain(settings_.document()).get(key);
  reading(settings_.where(), [&] {
    for (const auto& [pattern, value] : settings_.get(patterns).fields()) {
      if (!matches_end(pattern.text(), target)) continue;
      found = value;
      return;
    }
  });
  return {{arena, arena->dict({{key, found}})}, settings_.where()};
}

int64_t LoraConfig::rank_of(const std::string& target) const {
  return setting_for(target, "rank_pattern", "r").required_count("r");
}

double LoraConfig::scale_of(const std::string& target) const {
  const auto alpha = setting_for(target, "alpha_pattern", "lora_alpha").number("lora_alpha");
  if (!alpha || !std::isfinite(*alpha))
    throw damaged("{}: it has no lora_alpha", settings_.where());
  const auto rank = static_cast<double>(rank_of(target));
  return *alpha / (settings_.is_set("use_rslora") ? std::sqrt(rank) : rank);
}

bool LoraConfig::targets_parameter(std::string_view name) const {
  return std::ranges::any_of(texts_in(settings_.get("target_parameters")),
                             std::bind_front(ends_in_component, name));
}

bool LoraConfig::surely_targets(std::string_view module) const {
  return !settings_.has("layers_to_transform") && !settings_.is_set("exclude_modules") &&
         !saves_whole(module) &&
         std::ranges::any_of(texts_in(settings_.get("target_modules")),
                             std::bind_front(ends_in_component, module));
}

bool LoraConfig::saves_whole(std::string_view name) const {
  return std::ranges::any_of(texts_in(settings_.get("modules_to_save")), [&](std::string_view end) {
    return contains(formatted("{}.", name), formatted("{}.", end));
  });
}

bool LoraConfig::ties_copies() const {
  return settings_.is_set("ensure_weight_tying") &&
         (settings_.is_set("modules_to_tie") ||
          names_tied_module(settings_.get("modules_to_save")));
}

bool LoraConfig::ties_factors() const {
  return settings_.is_set("ensure_weight_tying") && !ties_copies() &&
         (settings_.is_set("target_modules_to_tie") || reading(settings_.where(), [&] {
            return names_tied_module(settings_.get("target_modules"));
          }));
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
