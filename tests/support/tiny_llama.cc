#include "support/tiny_llama.h"

#include <list>

#include "base/formatted.h"
#include "core/box.h"

namespace reshard {

TinyLlama::TinyLlama(Store::Abilities abilities)
    : store_(std::make_shared<MemoryStore>(abilities)) {
  CheckpointBuilder builder;
  std::list<std::vector<float>> buffers;
  float next = 0;
  const auto add = [&](const std::string& module, const Dims& shape) {
    std::vector<float>& elements = buffers.emplace_back(numel_of(shape));
    for (float& element : elements) element = next++;
    builder.add_weight({module + ".weight", DType::kFloat32, shape},
                       std::as_bytes(std::span(elements)));
  };
  add("model.embed_tokens", {16, 8});
  for (int layer = 0; layer < 2; ++layer) {
    const std::string prefix = formatted("model.layers.{}.", layer);
    for (const char* name : {"q_proj", "k_proj", "v_proj", "o_proj"})
      add(prefix + "self_attn." + name, {8, 8});
    for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(prefix + name, {12, 8});
    add(prefix + "mlp.down_proj", {8, 12});
    for (const char* name : {"input_layernorm", "post_attention_layernorm"})
      add(prefix + name, {8});
  }
  add("model.norm", {8});
  add("lm_head", {16, 8});
  store_->put(
      "/given/config.json",
      R"({"model_type": "llama", "hidden_size": 8, "intermediate_size": 12, "vocab_size": 16,
                  "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
                  "max_position_embeddings": 32, "tie_word_embeddings": false})");
  builder.add_side_file("mem://given/config.json");
  builder.write(kPath, {.to = Format::kHuggingFace}, settings());
}

ConvertOptions sharded_as(Format format) {
  switch (format) {
    case Format::kHuggingFace: return {.to = format, .max_shard_bytes = 2000};
    case Format::kLightning:
    case Format::kModelScope: return {.to = format};
    case Format::kMegatron:
    case Format::kMegatronBridge:
    case Format::kMegatronDist:
      return {.to = format, .parallel = {.tp = 2, .pp = 2}, .names = LayerNames::kLocal};
    case Format::kDeepSpeed: return {.to = format, .dp = 3, .zero = {.stage = 3}};
    default: return {.to = format, .dp = 3};
  }
}

}  // namespace reshard
