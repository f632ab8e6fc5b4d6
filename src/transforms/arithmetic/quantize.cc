#include "transforms/arithmetic/quantize.h"

#include <unordered_set>

#include "base/text.h"
#include "models/transformers/live_model.h"
#include "transforms/arithmetic/formulas.h"

namespace reshard {
namespace {

constexpr BlockShape kFp8Block{128, 128};
constexpr float kLargestE4M3 = 448;

/// Whether a weight is that of a plain linear layer of attention or of an MLP. A loader would put
/// codes into any other kind of module and ignore their scales, so only the usual names count.
bool is_linear_weight(const Parameter& one) {
  const std::vector<std::string> parts = split(one.name, '.');
  const Tensor& weight = one.weight.value();
  if (weight.rank() != 2 || weight.numel() == 0 || !is_floating(weight.dtype()) ||
      parts.size() < 4 || parts.back() != "weight")
    return false;
  const auto is_in_layer = [](const std::string& part) { return parse_count(part).has_value(); };
  const auto must_stay = [](const std::string& part) {
    constexpr std::array kWords{"vis",  "audio", "embed", "router",
                                "head", "mamba", "image", "projector"};
    return std::ranges::any_of(kWords, [&](const char* word) { return contains(part, word); });
  };
  const std::string& layer = parts[parts.size() - 2];
  const bool is_usual =
      layer.ends_with("_proj") ||
      is_one_of(layer, {"w1", "w2", "w3", "fc1", "fc2", "kv_a_proj_with_mqa", "in_proj_qkv",
                        "in_proj_qkvz", "in_proj_z", "query_key_value", "dense", "dense_h_to_4h",
                        "dense_4h_to_h"});
  // Mamba's kernels take these weights directly. Nemotron-H also calls its other blocks mixers.
  if (contains(one.name, "mixer") && is_one_of(layer, {"in_proj", "out_proj", "x_proj", "dt_proj"}))
    return false;
  // GPT-2's c_proj is transposed, and the other two steer much with few weights.
  return is_usual && !is_one_of(layer, {"c_proj", "eh_proj", "weights_proj"}) &&
         std::ranges::any_of(parts, is_in_layer) && std::ranges::none_of(parts, must_stay);
}

/// The modules of the weights that stay. vLLM looks for their names in files, and transformers for
/// their live names, so both are listed.
std::vector<std::string> unconverted_modules(const Checkpoint& model, const Settings& config) {
  std::set<std::string> modules{"lm_head"};
  const auto add = [&](const Parameter& one) {
    const std::string module = one.name.substr(0, one.name.rfind('.'));
    if (one.name.ends_with(".weight") || (module.ends_with("experts") && one.weight->rank() == 3))
      modules.insert(module);
  };
  std::unordered_set<const void*> kept;
  for (const Parameter& one : model.parameters) {
    if (is_linear_weight(one)) continue;
    add(one);
    kept.insert(one.weight.value().identity());
  }
  if (const auto live = transformers::live_model_of(model, config)) {
    for (const Parameter& one : live->parameters) {
      if (one.weight && (kept.contains(one.weight->identity()) ||
                         (one.weight->rank() == 2 && !is_linear_weight(one))))
        add(one);
    }
  }
  return {modules.begin(), modules.end()};
}

/// Without FP8 hardware, transformers takes the size of a block from the number of scales.
bool has_short_blocks(const Dims& shape) {
  return std::ranges::any_of(
      shape, [](int64_t size) { return size > kFp8Block.rows && size % kFp8Block.rows != 0; });
}

}  // namespace

void quantize_to_fp8(Checkpoint& checkpoint) {
  const Location& path = checkpoint.origin.path;
  const Settings config = transformers::config_of(checkpoint);
  const std::vector<std::string> unconverted = unconverted_modules(checkpoint, config);
  std::vector<Parameter> parameters;
  std::vector<std::string> uneven;
  std::vector<std::string> stacks;
  for (const Parameter& one : checkpoint.parameters) {
    const Tensor& weight = one.weight.value();
    if (!is_linear_weight(one)) {
      if (weight.rank() == 3 && contains(one.name, "experts")) stacks.push_back(one.name);
      parameters.push_back(one);
      continue;
    }
    const Tensor scales =
        block_scales(weight, kFp8Block, kLargestE4M3,
                     damaged("{}: '{}' holds NaN or Inf, and cannot be quantized", path, one.name));
    const Tensor codes = by_blocks(BlockOperation::kDivide, weight, scales, kFp8Block);
    parameters.push_back({.name = one.name, .weight = codes.cast(DType::kFloat8E4M3)});
    parameters.push_back({.name = one.name + "_scale_inv", .weight = scales});
    if (has_short_blocks(weight.shape())) uneven.push_back(one.name);
  }
  const int64_t count = std::ssize(parameters) - std::ssize(checkpoint.parameters);
  if (count == 0) {
    throw unsupported("{}: it has no linear layers that are known to load as FP8", path)
        .with_hint(message("leave out {}", option::kQuantize));
  }
  checkpoint.parameters = std::move(parameters);
  checkpoint.notes.add(formatted("quantized {} to FP8", counted(count, "weight")));
  if (!stacks.empty())
    checkpoint.notes.warn("stacked experts were not quantized: " + abridged(stacks));
  if (!uneven.empty()) {
    checkpoint.notes.warn(
        "these end in short blocks, which transformers reads rightly only on a GPU with FP8: " +
        abridged(uneven));
  }

  const auto arena = std::make_shared<Arena>();
  const Value settings =
      arena->dict({{"quant_method", arena->string("fp8")},
                   {"fmt", arena->string("e4m3")},
                   {"activation_scheme", arena->string("dynamic")},
                   {"weight_block_size", arena->integers({kFp8Block.rows, kFp8Block.columns})},
                   {"modules_to_not_convert", arena->strings(unconverted)}});
  checkpoint.config = {
      arena, arena->with(arena->retain(config.document()), "quantization_config", settings)};
}

}  // namespace reshard
