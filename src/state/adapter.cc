#include "state/adapter.h"

#include <algorithm>

#include "base/text.h"
#include "state/names.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kDefaultAdapter = "default";
constexpr std::string_view kSavedWhole = "modules_to_save";
constexpr std::string_view kPromptEncoder = "prompt_encoder";

/// Whether a part of a name is an attribute in which one of peft's methods keeps its weights.
bool is_adapter_module(std::string_view part) {
  static const std::vector<std::string> stems = split(
      "adamss_ beft_ boft_ bone_ c3a_ deft_ delora_ fourierft_ frod_ glora_ gralora_ hada_ hira_ "
      "hra_ ia3_l lily_ ln_tuning_layers lokr_ lora_ miss_ oft_ osf_ paca_ peanut_ poly_ psoft_ "
      "pvera_ randlora_ road_ shadow_ shira_ supertuning_ tinylora_ trainable_tokens_ unilora_ "
      "vblora_ vera_ waveft_",
      ' ');
  return part == kSavedWhole || std::ranges::any_of(stems, [&](const std::string& stem) {
           return part.starts_with(stem);
         });
}

/// Whether `part` can directly follow an adapter's attribute in a name that peft has saved.
bool is_inside_adapter(std::string_view part) {
  return parse_count(part) ||
         is_one_of(part, {"weight", "bias", "module_logits", "U_low", "S_low", "V_low", "X", "Xd",
                          "Xu", "zeros", "vector_a", "vector_b"});
}

/// The index of the adapter's name among the parts of a live name. In a live model each adapter
/// attribute is a dict keyed by that name, which is "default" unless the user chose another.
std::optional<size_t> position_of_adapter_name(const std::vector<std::string>& parts) {
  // FRoD shares some tensors between the layers of one kind, and names that kind first.
  if (parts.size() > 2 && parts[0] == "base_model" && parts[1].starts_with("frod_"))
    return parts.size() > 3 ? std::optional<size_t>(3) : std::nullopt;
  for (size_t i = 1; i < parts.size(); ++i) {
    if (parts[i] == kDefaultAdapter || (i == 1 && parts[0] == kPromptEncoder) ||
        (is_adapter_module(parts[i - 1]) && !is_inside_adapter(parts[i])))
      return i;
  }
  return std::nullopt;
}

/// Some of peft's methods save values that they compute from their weights, or that are in no state
/// dict. Renaming cannot produce those.
[[noreturn]] void refuse_method(std::string_view evidence) {
  throw unsupported("peft does not save this adapter's weights as they were trained: {}", evidence)
      .with_hint(
          "`reshard merge` gives the whole state dict; load that with peft, and call "
          "save_pretrained");
}

/// peft's saved name for a prompt encoder's tensor. Unset for a network that computes the prompt.
std::optional<std::string> saved_prompt_name(std::span<const std::string> parts) {
  std::string rest = join(parts.subspan(2), ".");
  if (rest == "embedding.weight") return "prompt_embeddings";
  if (is_one_of(rest, {"prefix_task_cols", "prefix_task_rows"})) return rest;
  return std::nullopt;
}

bool computes_prompt(std::string_view name) {
  return name.starts_with("prompt_encoder.") && !saved_adapter_name(name);
}

/// The name of the base model's embedding or head that a tensor belongs to, or else "".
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
    const std::string name = without_wrappers(weight.name);
    // Segment Anything has a prompt_encoder of its own.
    if (name.starts_with("prompt_encoder."))
      return name.starts_with("prompt_encoder.default.") || saved_adapter_name(name);
    if (name == "prompt_embeddings") return true;
    return name.starts_with(kPeftPrefix) && (is_added_by_adapter(name) || saved_adapter_name(name));
  });
}

std::set<std::string> live_adapters_in(std::span<const NamedTensor> weights) {
  std::set<std::string> adapters;
  for (const NamedTensor& weight : weights) {
    const std::vector<std::string> parts = split(without_wrappers(weight.name), '.');
    if (const std::optional<size_t> position = position_of_adapter_name(parts))
      adapters.insert(parts[*position]);
  }
  return adapters;
}

bool holds_base_model(std::span<const NamedTensor> weights) {
  // A save of the adapter alone may also have the base's embeddings, biases and buffers.
  bool adapts_layers = false;
  bool has_base_layer = false;
  bool has_base_matrix = false;
  for (const auto& [stored_name, tensor] : weights) {
    const std::string name = without_wrappers(stored_name);
    if (!embedding_module_of(name).empty() || contains(name, kSavedWhole)) continue;
    if (is_added_by_adapter(name)) {
      adapts_layers = true;
    } else if (name.starts_with("base_model.") && !name.ends_with("bias")) {
      has_base_layer = has_base_layer || contains(name, ".base_layer.");
      has_base_matrix = has_base_matrix || (tensor.rank() > 1 && name.ends_with("weight"));
    }
  }
  return adapts_layers ? has_base_layer : has_base_matrix;
}

void require_savable_adapter(std::span<const NamedTensor> weights, const Settings& config) {
  if (const std::set<std::string> adapters = live_adapters_in(weights); adapters.size() > 1) {
    throw ambiguous("the model has more than one adapter:")
        .with_details({adapters.begin(), adapters.end()})
        .with_hint(message("leave the others out, as in {}",
                           option::kExclude(formatted("*.{}*", as_glob(*adapters.rbegin())))));
  }
  for (const auto& [name, tensor] : weights) {
    if (computes_prompt(name)) refuse_method(formatted("its prompt is computed with '{}'", name));
    if (contains(name, ".shira_weight.") || contains(name, "internal_xlora_classifier"))
      refuse_method(formatted("it has '{}'", name));
  }
  if (config.is_set("save_only_topk_weights")) refuse_method("save_only_topk_weights is set");
  if (config.text("peft_type") == "ADALORA" && !config.get("rank_pattern").fields().empty())
    refuse_method("AdaLoRA's rank_pattern prunes them");
}

std::optional<std::string> saved_adapter_name(std::string_view live_name) {
  std::vector<std::string> parts = split(live_name, '.');
  if (parts.back().starts_with("adaption_")) return std::string(live_name);
  const std::optional<size_t> position = position_of_adapter_name(parts);
  if (!position) return std::nullopt;
  const std::string& module_name = parts[*position - 1];
  if (module_name == kPromptEncoder) return saved_prompt_name(parts);
  if (module_name == "ranknum") return std::nullopt;  // AdaLoRA takes it from its config.
  // ShadowPEFT saves every adapter under the default name.
  if (module_name.starts_with("shadow_")) {
    parts[*position] = kDefaultAdapter;
    return join(parts, ".");
  }
  if (module_name == "lora_magnitude_vector") parts.resize(*position + 1);
  const auto name = parts.begin() + static_cast<std::ptrdiff_t>(*position);
  parts.erase(module_name == kSavedWhole ? name - 1 : name, name + 1);
  return join(parts, ".");
}

std::string live_adapter_name(std::string_view saved_name, const Settings& config) {
  if (saved_name == "prompt_embeddings")
    return formatted("{}.{}.embedding.weight", kPromptEncoder, kDefaultAdapter);
  std::vector<std::string> parts = split(saved_name, '.');
  const Value whole_modules = config.get(kSavedWhole);
  std::string module_name;
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    module_name += "." + *part;
    const auto is_this_module = [&](Value ending) { return module_name.ends_with(ending.text()); };
    if (is_adapter_module(*part)) {
      const bool is_magnitude = *part == "lora_magnitude_vector";
      parts.emplace(part + 1, kDefaultAdapter);
      if (is_magnitude) parts.emplace_back("weight");
      break;
    }
    if (whole_modules.is_sequence() && std::ranges::any_of(whole_modules.items(), is_this_module)) {
      parts.insert(part + 1, formatted("{}.{}", kSavedWhole, kDefaultAdapter));
      break;
    }
  }
  return join(parts, ".");
}

std::optional<std::string> missing_embedding_in(std::span<const NamedTensor> weights) {
  std::optional<std::string> missing;
  for (const NamedTensor& weight : weights) {
    const std::string& name = weight.name;
    if (contains(name, ".trainable_tokens_")) return std::nullopt;
    const std::string module = embedding_module_of(without_wrappers(name));
    if (!is_one_of(module, {"embed_tokens", "lm_head"}) || !contains(name, module + ".lora_"))
      continue;
    std::string base = name.substr(0, name.find(".lora_")) + ".base_layer.weight";
    if (std::ranges::count(weights, base, &NamedTensor::name) == 0) missing = std::move(base);
  }
  return missing;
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
  if (live_adapters_in(weights).empty() && !holds_base_model(weights)) return {};
  require_savable_adapter(weights, config);
  std::vector<NamedTensor> kept;
  std::vector<std::string> left_out;
  bool is_live = false;
  for (const auto& [name, tensor] : weights) {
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
  const auto bias = std::ranges::find_if(left_out, [](const std::string& name) {
    return name.ends_with(".bias") && !contains(name, ".original_module.");
  });
  if (config.document().root.is_none() && bias != left_out.end()) {
    throw ambiguous(
        "only adapter_config.json tells whether the base's biases, such as '{}', were trained",
        *bias)
        .with_hint(message("pass {} with a folder that has it", option::kLike));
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
