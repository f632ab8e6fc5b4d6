#include "models/megatron/flags.h"

#include "base/text.h"
#include "containers/json.h"

namespace reshard {
namespace {

/// Whether Megatron works a setting out by itself, or it is no matter of the model and its ranks.
bool needs_no_flag(std::string_view key) {
  return is_one_of(key, {"layernorm_epsilon", "layernorm_zero_centered_gamma", "tokenizer_type",
                         "padded_vocab_size", "params_dtype", "world_size", "data_parallel_size",
                         "transformer_pipeline_model_parallel_size", "use_dist_ckpt", "no_save_rng",
                         "no_save_optim", "virtual_pipeline_model_parallel_size"});
}

bool has_no_flag(std::string_view key) {
  return key.starts_with("reshard_") ||
         is_one_of(key, {"beta_fast", "beta_slow", "softmax_scale", "activation_func",
                         "gated_linear_unit", "final_logit_softcapping"});
}

/// Gives the flag that turns off a setting which is on by default, or "" for any other.
std::string_view flag_against(std::string_view key) {
  if (key == "add_bias_linear") return "disable-bias-linear";
  if (key == "bias_gelu_fusion") return "no-bias-gelu-fusion";
  if (key == "moe_grouped_gemm") return "no-moe-grouped-gemm";
  return key == "yarn_correction_range_round_to_int" ? "no-yarn-correction-range-round-to-int" : "";
}

std::vector<std::string> words_for(std::string_view key, Value value) {
  if (value.is(Value::Kind::kString)) return {std::string(value.text())};
  if (!value.is_sequence()) return {to_json(value, JsonStyle::kCompact)};
  auto numbers = mapped(value.dims(), [](int64_t number) { return std::to_string(number); });
  if (key == "mrope_section") return numbers;
  return {key == "window_size" ? join(numbers, ",") : formatted("[{}]", join(numbers, ","))};
}

}  // namespace

MegatronFlags flags_for(const Settings& args) {
  MegatronFlags flags;
  std::vector<std::string> words;
  for (const auto& [field, value] : args.document().root.fields()) {
    const std::string_view key = field.text();
    if (value.is_none() || needs_no_flag(key)) continue;
    if (key == "moe_grouped_gemm" &&
        (!args.has("num_experts") || args.text("transformer_impl") == "local"))
      continue;
    std::string flag(key);
    std::ranges::replace(flag, '_', '-');
    if (has_no_flag(key)) {
      flags.without_flag.push_back(
          formatted("{} = {}", replaced(key, "reshard_", ""), words_for(key, value)[0]));
    } else if (value.is(Value::Kind::kBool)) {
      if (!value.boolean()) flag = flag_against(key);
      if (value.boolean() && is_one_of(key, {"add_bias_linear", "bias_gelu_fusion"})) continue;
      if (!flag.empty()) words.push_back("--" + flag);
    } else if (const std::vector<std::string> own = words_for(key, value);
               own[0].starts_with('-')) {
      // The parser would take such a value for a flag.
      words.push_back(shell_quoted(formatted("--{}={}", flag, own[0])));
    } else {
      words.push_back("--" + flag);
      append(words, mapped(own, shell_quoted));
    }
  }
  flags.line = join(words, " ");
  return flags;
}

}  // namespace reshard
