#include "transforms/arithmetic/dequantize.h"

#include <unordered_set>

#include "base/text.h"
#include "models/precision.h"
#include "models/transformers/live_model.h"
#include "transforms/arithmetic/schemes.h"

namespace reshard {
namespace {

/// The second key is that of early releases of compressed-tensors.
constexpr std::array<std::string_view, 2> kQuantizationKeys{"quantization_config",
                                                            "compression_config"};
constexpr std::string_view kModelOptFile = "hf_quant_config.json";

/// The `quantization_config`, wherever a model has it. The settings are empty if it has none.
Settings quantization_of(const Checkpoint& checkpoint, const Settings& config) {
  // Multimodal models may have it in their language model's part.
  for (const Settings& section : {config, config.section("text_config")}) {
    for (const std::string_view key : kQuantizationKeys) {
      if (section.has(key)) return section.section(key);
    }
  }
  const Settings of_modelopt = json_beside(checkpoint, kModelOptFile).section("quantization");
  if (!of_modelopt.has("quant_algo")) return {{}, config.where()};
  const auto arena = std::make_shared<Arena>();
  const Value method = arena->string(lowercase(of_modelopt.text("quant_algo")));
  return {{arena, arena->dict({{"quant_method", method}})}, of_modelopt.where()};
}

DType computing_dtype(const Settings& config) {
  for (const Settings& section : {config, config.section("text_config")}) {
    for (const std::string_view key : {"dtype", "torch_dtype"}) {
      if (const auto dtype = parse_dtype(section.text(key)); dequantizes(dtype))
        return dtype.value();
    }
  }
  return DType::kBFloat16;
}

void remove_quantization_settings(Checkpoint& checkpoint, const Settings& config) {
  const auto arena = std::make_shared<Arena>();
  Value root = arena->retain(config.document());
  for (const std::string_view key : kQuantizationKeys) {
    if (config.has(key)) root = arena->without(root, key);
    if (config.section("text_config").has(key))
      root = arena->with(root, "text_config", arena->without(root.get("text_config"), key));
  }
  if (root.is_mapping()) checkpoint.config = {arena, root};
  std::erase_if(checkpoint.side_files, [](const Location& file) {
    return is_one_of(file.filename(),
                     {"quantize_config.json", "quantization_config.json", kModelOptFile});
  });
}

/// Whether a tensor says how activations or the KV cache are quantized, which then no longer are.
bool is_for_activations(std::string_view name) {
  return is_one_of(name.substr(name.rfind('.') + 1),
                   {"input_scale", "input_scale_ub", "input_zero_point", "output_scale",
                    "activation_scale", "scale_input", "q_scale", "k_scale", "v_scale", "kv_scale",
                    "prob_scale", "gate_up_proj_activation_scale", "down_proj_activation_scale"});
}

/// Replaces what the schemes can decode. Returns how many weights that were.
int64_t decode_weights(Checkpoint& checkpoint, const Settings& settings, DType dtype) {
  QuantizedWeights stored(checkpoint.weights(), settings);
  int64_t count = 0;
  for (Parameter& one : checkpoint.parameters) {
    // An optimizer that trains codes and scales could not go on with plain weights.
    if (!one.weight || one.master || !one.slots.empty()) continue;
    try {
      const std::optional<NamedTensor> plain = stored.decode(one.name);
      if (!plain) continue;
      one.name = plain->name;
      one.weight = plain->tensor.rounded(dtype, one.name);
      ++count;
    } catch (const Malformed& problem) {
      throw Malformed("the quantized weight '{}': {}", one.name, problem.what());
    }
  }
  std::erase_if(checkpoint.parameters,
                [&](const Parameter& one) { return one.weight && stored.was_used_up(one.name); });
  return count;
}

/// Finds the tensors that are still quantized. Codes that have lost their scales are among them.
std::unordered_set<std::string> undecoded_in(const Checkpoint& checkpoint) {
  const std::vector<NamedTensor> weights = checkpoint.weights();
  std::unordered_set<std::string> names;
  for (const auto& [name, codes] : quantized_tensors(weights)) names.insert(name);
  for (const auto& [name, tensor] : weights) {
    const bool is_narrow = width_of(tensor.dtype()) == 1 && tensor.dtype() != DType::kBool;
    if ((tensor.rank() > 1 && is_narrow) || name.ends_with(".weight_packed") ||
        name.ends_with(".qweight"))
      names.insert(name);
  }
  return names;
}

}  // namespace

void dequantize(Checkpoint& checkpoint, std::optional<DType> dtype) {
  const Settings config = transformers::config_of(checkpoint);
  const Settings settings = quantization_of(checkpoint, config);
  const bool is_declared = !settings.document().root.is_none();
  const int64_t decoded = reading(checkpoint.origin.path, [&] {
    return decode_weights(checkpoint, settings, dtype.value_or(computing_dtype(config)));
  });
  if (decoded == 0 && !is_declared) return;
  if (decoded > 0) checkpoint.notes.add("dequantized " + counted(decoded, "weight"));

  const std::unordered_set<std::string> left = undecoded_in(checkpoint);
  for (Parameter& one : checkpoint.parameters) {
    if (!one.weight || !left.contains(one.name)) continue;
    one.weight = Tensor::unreadable(
        one.weight->dtype(), one.weight->shape(),
        unsupported("{}: '{}' is quantized{} in a way that cannot be undone, or lacks its scales",
                    checkpoint.origin.path, one.name,
                    is_declared ? " by " + scheme_name(settings) : "")
            .with_hint(message("FP8, MXFP4, compressed-tensors' INT4, NF4 and FP4 can be "
                               "dequantized; {} casts only the tensors that it names",
                               option::kDtypeOf)));
  }
  // The weights of an unknown scheme may look like plain ones, so only its config tells of them.
  if (!left.empty() || !is_known_scheme(settings)) return;
  std::vector<std::string> of_activations;
  std::erase_if(checkpoint.parameters, [&](const Parameter& one) {
    if (is_for_activations(one.name)) of_activations.push_back(one.name);
    return is_for_activations(one.name);
  });
  checkpoint.notes.list("left out the scales of activations", of_activations);
  if (is_declared) remove_quantization_settings(checkpoint, config);
}

bool is_quantized(const Checkpoint& checkpoint) {
  return !quantized_tensors(checkpoint.weights()).empty();
}

void require_unquantized(const Checkpoint& checkpoint, std::string_view job) {
  const std::vector<NamedTensor> weights = checkpoint.weights();
  const Settings settings = quantization_of(checkpoint, transformers::config_of(checkpoint));
  const bool is_declared = !settings.document().root.is_none();
  const std::unordered_set<std::string> declared =
      is_declared ? undecoded_in(checkpoint) : std::unordered_set<std::string>();
  const auto quantized = quantized_tensors(weights);
  for (const auto& [name, tensor] : weights) {
    if (!declared.contains(name) && !quantized.contains(name)) continue;
    throw unsupported("{}: '{}' is quantized{} in a way that cannot be undone, so it cannot be {}",
                      checkpoint.origin.path, name,
                      is_declared ? " by " + scheme_name(settings) : "", job);
  }
  if (!is_declared) return;
  throw unsupported("{}: it is quantized by {} in a way that cannot be undone, so it cannot be {}",
                    checkpoint.origin.path, scheme_name(settings), job);
}

}  // namespace reshard
