#include "models/adapter.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/text.h"
#include "models/tied_head.h"

namespace reshard {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kSavedWhole = "modules_to_save";
constexpr std::string_view kPromptEncoder = "prompt_encoder";

/// The attributes in which peft's methods keep their weights.
bool is_adapter_module(std::string_view part) {
  constexpr std::array kStems{"lora_",
                              "ia3_l",
                              "hada_",
                              "lokr_",
                              "oft_",
                              "boft_",
                              "vera_",
                              "vblora_",
                              "hra_",
                              "fourierft_",
                              "trainable_tokens_",
                              "ln_tuning_layers",
                              "bone_",
                              "c3a_",
                              "delora_",
                              "miss_",
                              "osf_",
                              "poly_",
                              "randlora_",
                              "road_",
                              "shira_",
                              "waveft_"};
  return part == kSavedWhole ||
         std::ranges::any_of(kStems, [&](const char* stem) { return part.starts_with(stem); });
}

/// In a live model each such attribute is a dict by the adapter's name, which for any method is
/// "default" unless the user chose another.
std::optional<size_t> position_of_adapter_name(const std::vector<std::string>& parts) {
  for (size_t i = 1; i < parts.size(); ++i) {
    if (parts[i] == "default" || (i == 1 && parts[0] == kPromptEncoder) ||
        (is_adapter_module(parts[i - 1]) && !is_one_of(parts[i], {"weight", "bias"})))
      return i;
  }
  return std::nullopt;
}

/// Some methods save what they compute from their weights, or what is in no state dict.
[[noreturn]] void refuse_method(std::string_view evidence) {
  throw unsupported("peft does not save this adapter's weights as they were trained: {}", evidence)
      .with_hint(
          "`reshard merge` gives the whole state dict; load that with peft, and call "
          "save_pretrained");
}

std::string saved_prompt_name(std::span<const std::string> parts) {
  std::string rest = join(parts.subspan(2), ".");
  if (rest == "embedding.weight") return "prompt_embeddings";
  if (!is_one_of(rest, {"prefix_task_cols", "prefix_task_rows"}))
    refuse_method(formatted("its prompt is computed with '{}'", join(parts, ".")));
  return rest;
}

void require_plain_method(std::span<const NamedTensor> weights, const Settings& config) {
  for (const auto& [name, tensor] : weights) {
    if (contains(name, ".shira_weight.") || contains(name, "internal_xlora_classifier"))
      refuse_method(formatted("it has '{}'", name));
  }
  if (config.is_set("save_only_topk_weights")) refuse_method("save_only_topk_weights is set");
  if (config.text("peft_type") == "ADALORA" && !config.get("rank_pattern").fields().empty())
    refuse_method("AdaLoRA's rank_pattern prunes them");
}

/// The input or the output embedding that a tensor of the base model belongs to. Empty for others.
std::string embedding_module_of(std::string_view name) {
  const std::vector<std::string> parts = split(name, '.');
  const auto module = std::ranges::find_if(parts, [](const std::string& part) {
    return is_one_of(part, {"embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings",
                            "lm_head", "embed_out"});
  });
  return module == parts.end() || parts[0] != "base_model" ? "" : *module;
}

/// Whether peft saves this tensor of the base model with the adapter.
bool is_saved_with_adapter(const std::string& name, const Settings& config, bool saves_embeddings) {
  if (contains(name, ".original_module.")) return false;  // A trained copy stands in its place.
  const std::string module = embedding_module_of(name);
  if (saves_embeddings && !module.empty()) return true;
  if (is_one_of(module, {"embed_tokens", "lm_head"}) && contains(name, module + ".base_layer."))
    return config.text("peft_type") != "TRAINABLE_TOKENS" && !config.has("trainable_token_indices");
  const std::string_view biases = config.text("bias");
  return (biases == "all" && name.ends_with(".bias")) ||
         (biases.ends_with("_only") && name.ends_with(".base_layer.bias"));
}

}  // namespace

bool is_adapter(std::span<const NamedTensor> weights) {
  return std::ranges::any_of(weights, [](const NamedTensor& weight) {
    if (weight.name == "prompt_embeddings" || weight.name.starts_with("prompt_encoder.default."))
      return true;
    return weight.name.starts_with(kPeftPrefix) &&
           (is_added_by_adapter(weight.name) || saved_adapter_name(weight.name));
  });
}

std::optional<std::string> saved_adapter_name(std::string_view live_name) {
  std::vector<std::string> parts = split(live_name, '.');
  if (parts.back().starts_with("adaption_")) return std::string(live_name);
  const std::optional<size_t> position = position_of_adapter_name(parts);
  if (!position) return std::nullopt;
  const std::string& module_name = parts[*position - 1];
  if (module_name == kPromptEncoder) return saved_prompt_name(parts);
  if (module_name == "ranknum") return std::nullopt;  // AdaLoRA takes it from its config.
  if (module_name == "lora_magnitude_vector") parts.resize(*position + 1);
  const auto name = parts.begin() + static_cast<std::ptrdiff_t>(*position);
  parts.erase(module_name == kSavedWhole ? name - 1 : name, name + 1);
  return join(parts, ".");
}

std::optional<int64_t> embedding_rows_in(std::span<const NamedTensor> weights) {
  for (const auto& [name, tensor] : weights) {
    if (is_input_embedding(base_name_of(name)) && !is_added_by_adapter(name) && tensor.rank() == 2)
      return tensor.shape()[0];
  }
  return std::nullopt;
}

std::vector<std::string> keep_only_adapter(std::vector<NamedTensor>& weights,
                                           const Settings& config, bool saves_embeddings) {
  std::vector<NamedTensor> kept;
  std::vector<std::string> left_out;
  std::set<std::string> adapters;
  bool is_live = false;
  for (const auto& [name, tensor] : weights) {
    const std::vector<std::string> parts = split(name, '.');
    if (const std::optional<size_t> position = position_of_adapter_name(parts))
      adapters.insert(parts[*position]);
    if (std::optional<std::string> saved = saved_adapter_name(name)) {
      is_live = true;
      kept.push_back({std::move(*saved), tensor});
    } else if (is_saved_with_adapter(name, config, saves_embeddings)) {
      kept.push_back({name, tensor});
    } else {
      left_out.push_back(name);
    }
  }
  if (!is_live) return {};
  if (adapters.size() > 1) {
    throw ambiguous("the model has more than one adapter:")
        .with_details({adapters.begin(), adapters.end()})
        .with_hint("leave the others out, as in --exclude " +
                   shell_quoted(formatted("*.{}*", as_glob(*adapters.rbegin()))));
  }
  require_plain_method(weights, config);
  const auto bias = std::ranges::find_if(left_out, [](const std::string& name) {
    return name.ends_with(".bias") && !contains(name, ".original_module.");
  });
  if (config.document().root.is_none() && bias != left_out.end()) {
    throw ambiguous(
        "only adapter_config.json tells whether the base's biases, such as '{}', were trained",
        *bias)
        .with_hint("pass --like with a folder that has it");
  }
  weights = std::move(kept);
  return left_out;
}

bool is_added_by_adapter(std::string_view name) {
  return std::ranges::any_of(split(name, '.'), is_adapter_module);
}

std::string base_name_of(std::string_view adapter_tensor) {
  if (adapter_tensor.starts_with(kPeftPrefix)) adapter_tensor.remove_prefix(kPeftPrefix.size());
  std::vector<std::string> parts = split(adapter_tensor, '.');
  std::erase(parts, "base_layer");
  std::erase(parts, "token_adapter");
  if (const auto added = std::ranges::find_if(parts, is_adapter_module); added != parts.end()) {
    parts.erase(added, parts.end());
    parts.emplace_back("weight");
  }
  return join(parts, ".");
}

}  // namespace reshard
