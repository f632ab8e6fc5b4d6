#include "transforms/arithmetic/adapter_parts.h"

#include "base/text.h"
#include "state/adapter.h"
#include "state/names.h"

namespace reshard {
namespace {

/// Gives the place for a tensor whose name goes on with `attribute`, or null.
std::optional<Tensor>* place_for(LoraFactors& factors, std::string_view attribute, bool is_bias) {
  factors.is_of_embedding |= attribute.starts_with("lora_embedding_");
  if (is_bias) return attribute == "lora_B" ? &factors.bias : nullptr;
  if (is_one_of(attribute, {"lora_A", "lora_embedding_A"})) return &factors.a;
  if (is_one_of(attribute, {"lora_B", "lora_embedding_B"})) return &factors.b;
  return attribute == "lora_magnitude_vector" ? &factors.magnitude : nullptr;
}

void add_tensor(AdapterParts& adapter, const NamedTensor& stored, const Location& path) {
  std::vector<std::string> parts = split(plain_name(stored.name), '.');
  if (parts.size() > 2 && parts[0] == "base_model" && parts[1] == "model")
    parts.erase(parts.begin(), parts.begin() + 2);
  const auto depth = static_cast<int64_t>(std::erase(parts, "base_layer"));
  std::erase(parts, "token_adapter");
  std::erase(parts, "original_module");
  const auto added = std::ranges::find_if(parts, is_added_by_adapter);
  const std::string module = join({parts.begin(), added}, ".");
  if (added == parts.end()) {
    adapter.plain.push_back({module, stored.tensor});
  } else if (*added == "modules_to_save") {
    // The adapter's name follows, except in the embeddings of a saved adapter.
    const auto rest = added + (parts.end() - added > 2 ? 2 : 1);
    adapter.copies.push_back({module + "." + join({rest, parts.end()}, "."), stored.tensor});
  } else if (*added == "trainable_tokens_delta") {
    adapter.tokens.emplace(module, stored.tensor);
  } else if (*added != "trainable_tokens_original") {
    std::optional<Tensor>* place =
        place_for(adapter.factors[{module, depth}], *added, parts.back() == "bias");
    if (place == nullptr || *place || !is_floating(stored.tensor.dtype()))
      throw unsupported("{}: '{}' is no tensor of plain LoRA or DoRA", path, stored.name);
    *place = stored.tensor;
  }
}

}  // namespace

AdapterParts parts_of_adapter(const Checkpoint& run, bool has_base) {
  const std::vector<NamedTensor> weights = run.weights();
  if (const std::set<std::string> adapters = live_adapters_in(weights); adapters.size() > 1) {
    throw ambiguous("{}: it has more than one adapter:", run.origin.path)
        .with_details({adapters.begin(), adapters.end()})
        .with_hint(message("first export one with {} and {} for the others, and then merge that",
                           option::kTo("hf"), option::kExclude));
  }
  AdapterParts adapter;
  for (const NamedTensor& weight : weights) {
    // With a grown vocabulary, peft saves the untrained embeddings beside their trained copies.
    if (has_base || !contains(weight.name, ".original_module."))
      add_tensor(adapter, weight, run.origin.path);
  }
  for (const auto& [wrapper, factors] : adapter.factors) {
    if (factors.a && factors.b) continue;
    throw damaged("{}: the adapter of '{}' lacks lora_{}", run.origin.path, wrapper.first,
                  factors.a ? "B" : "A");
  }
  return adapter;
}

}  // namespace reshard
