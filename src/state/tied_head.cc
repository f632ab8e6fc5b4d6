#include "state/tied_head.h"

#include <algorithm>

#include "base/text.h"
#include "containers/json.h"
#include "state/names.h"

namespace reshard {
namespace {

constexpr std::string_view kHead = "lm_head.weight";

/// BERT and its kin have a head of several layers, and an adapter is not the whole model.
bool rules_out_a_plain_head(std::string_view name) {
  return contains(name, "lm_head.") || contains(name, "cls.predictions.") ||
         name.starts_with("base_model.");
}

bool ties_a_causal_model(Value config) {
  const Value architectures = config.get("architectures");
  const auto is_causal = [](Value name) {
    return name.text().ends_with("ForCausalLM") || name.text().ends_with("LMHeadModel");
  };
  if (architectures.is_none() || std::ranges::none_of(architectures.items(), is_causal))
    return false;
  // These models have another name than lm_head for their head.
  const Value type = config.get("model_type");
  if (!type.is_none() && is_one_of(type.text(), {"biogpt", "whisper", "trocr", "git"}))
    return false;
  return ties_head(config);
}

}  // namespace

bool is_head(std::string_view name) { return name == kHead; }

bool is_input_embedding(std::string_view name) {
  return ends_in_component(name, "embed_tokens.weight") || ends_in_component(name, "wte.weight") ||
         ends_in_component(name, "word_embeddings.weight");
}

bool may_be_tied(std::string_view name) {
  return is_input_embedding(name) || contains(name, "head") ||
         contains(name, "predictions.decoder");
}

bool ties_head(Value config) {
  if (const std::optional<Value> tied = config.find("tie_word_embeddings")) {
    return tied->is(Value::Kind::kBool) && tied->boolean();
  }
  // transformers 4 leaves the setting out where it is true. But a config that was written by hand
  // may leave it out too, and for these families it then is false.
  const Value type = config.get("model_type");
  return !type.is(Value::Kind::kString) ||
         !is_one_of(type.text(),
                    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe",
                     "phi", "phi3", "gptj", "gpt_neox", "olmo", "olmo2", "deepseek_v3"});
}

int64_t numel_of_repeated_head(const Checkpoint& checkpoint) {
  const std::vector<NamedTensor> weights = checkpoint.weights();
  const auto head = std::ranges::find_if(weights, is_head, &NamedTensor::name);
  const auto embedding = std::ranges::find_if(weights, is_input_embedding, &NamedTensor::name);
  const auto path = checkpoint.side_file("config.json");
  if (head == weights.end() || embedding == weights.end() || !path ||
      head->tensor.identity() == embedding->tensor.identity() ||
      !head->tensor.has_type_of(embedding->tensor)) {
    return 0;
  }
  return ties_head(read_json(*path).root) ? head->tensor.numel() : 0;
}

void restore_tied_head(Checkpoint& checkpoint) {
  if (checkpoint.origin.format.framework == Framework::kMegatron) return;  // Its args record ties.
  std::vector<NamedTensor> embeddings;
  for (NamedTensor& weight : checkpoint.weights()) {
    const std::string name = without_wrappers(weight.name);
    if (rules_out_a_plain_head(name)) return;
    if (is_input_embedding(name)) embeddings.push_back(std::move(weight));
  }
  const auto path = checkpoint.side_file("config.json");
  if (embeddings.empty() || !path) return;
  const Document config = read_json(*path);
  if (!reading(path->string(), [&] { return ties_a_causal_model(config.root); })) return;

  if (embeddings.size() > 1) {
    checkpoint.notes.add(formatted(
        "config.json ties {} to the input embedding, but that could be '{}' or '{}': not added",
        kHead, embeddings[0].name, embeddings[1].name));
    return;
  }
  checkpoint.parameters.push_back({.name = std::string(kHead), .weight = embeddings[0].tensor});
  checkpoint.origin.has_restored_head = true;
  checkpoint.notes.add(formatted("config.json ties {} to '{}', so it is a second name for that",
                                 kHead, embeddings[0].name));
}

}  // namespace reshard
