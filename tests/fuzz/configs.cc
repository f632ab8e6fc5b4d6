// Fuzzes the readers of JSON files. Each of them is given the same text.
#include "containers/json.h"
#include "fuzz/targets.h"
#include "models/families/config.h"
#include "models/rules/file.h"
#include "transforms/arithmetic/lora_config.h"
#include "transforms/arithmetic/schemes.h"

namespace reshard {
namespace {

void read_as_rules(const Location& path) {
  const RulesFile file = read_rules_file(path);
  const std::vector<std::string> names{"decoder.layers.0.mlp.linear_fc1.weight", "bias"};
  rules_file_for(file.rules, names, file.tensor_ranks);
  const Tensor whole = Tensor::zeros(DType::kFloat32, {24, 12});
  for (const Rule& rule : file.rules) {
    if (!rule.cut.axis || rule.cut.most_parts(whole.shape()) % 2 != 0) continue;
    const std::array parts{rule.cut.part_of(whole, 0, 2), rule.cut.part_of(whole, 1, 2)};
    require(rule.cut.join(parts).has_type_of(whole), "joining undoes a cut");
  }
}

void read_as_adapter(const Settings& settings) {
  const LoraConfig config(settings, {}, /*has_own_base=*/false);
  config.class_ending();
  for (const std::string module : {"model.layers.1.self_attn.q_proj", "model.embed_tokens"}) {
    config.targets_parameter(module);
    config.surely_targets(module);
    is_accepted([&] { config.scale_of(module); });
    is_accepted([&] { config.tokens_of(module); });
  }
}

/// Decodes a weight of each scheme that has settings. The text is also the state of the NF4 one.
void read_as_quantization(const Settings& settings, std::string_view text) {
  using enum DType;
  constexpr std::array<int32_t, 2> kShape{32, 32};
  const std::string shape(reinterpret_cast<const char*>(kShape.data()), sizeof kShape);
  const std::vector<NamedTensor> weights{
      {"fp8.weight", Tensor::zeros(kFloat8E4M3, {32, 24})},
      {"fp8.weight_scale", Tensor::zeros(kFloat32, {2, 1})},
      {"int4.weight_packed", Tensor::zeros(kInt32, {32, 4})},
      {"int4.weight_scale", Tensor::zeros(kFloat32, {32, 2})},
      {"int4.weight_shape", Tensor::literal(kInt32, {2}, shape)},
      {"int4.weight_zero_point", Tensor::zeros(kInt32, {4, 2})},
      {"nf4.weight", Tensor::zeros(kUInt8, {512, 1})},
      {"nf4.weight.absmax", Tensor::zeros(settings.has("nested_offset") ? kUInt8 : kFloat32, {16})},
      {"nf4.weight.nested_absmax", Tensor::zeros(kFloat32, {1})},
      {"nf4.weight.nested_quant_map", Tensor::zeros(kFloat32, {256})},
      {"nf4.weight.quant_map", Tensor::zeros(kFloat32, {16})},
      {"nf4.weight.quant_state.bitsandbytes__nf4",
       Tensor::literal(kUInt8, {std::ssize(text)}, std::string(text))}};
  scheme_name(settings);
  QuantizedWeights stored(weights, settings);
  for (const char* name : {"fp8.weight", "int4.weight_packed", "nf4.weight"}) {
    is_accepted([&] {
      if (const std::optional<NamedTensor> plain = stored.decode(name))
        read_start_of(plain->tensor);
    });
  }
}

}  // namespace

void fuzz_config(std::string_view bytes) {
  const Location path = as_file(bytes);
  const bool is_json = is_accepted([&] { check_json(path); });
  const Settings settings = Settings::from_json(path);
  require(is_json, "the check of a JSON file takes what the reader takes");
  const std::string written = to_json(settings.document().root, JsonStyle::kIndented);
  std::string again;
  is_accepted([&] { again = to_json(parse_json(written).root, JsonStyle::kIndented); });
  require(again == written, "JSON that was written reads back as the same values");

  is_accepted([&] { read_as_rules(path); });
  is_accepted([&] { read_as_adapter(settings); });
  is_accepted([&] { read_as_quantization(settings, bytes); });
  is_accepted([&] { architecture_in_config(settings); });
}

}  // namespace reshard
