#include "models/megatron/run_config.h"

#include <numeric>

#include "base/text.h"
#include "models/megatron/args.h"

namespace reshard {
namespace {

/// A field's name in a config class, and its name in `args`.
constexpr auto kRenamed = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"num_moe_experts", "num_experts"},
    {"rope_scaling", "use_rope_scaling"},
    {"seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor"},
    {"seq_length", "max_position_embeddings"},
    {"num_layers_in_first_pipeline_stage", "decoder_first_pipeline_num_layers"},
    {"num_layers_in_last_pipeline_stage", "decoder_last_pipeline_num_layers"},
    {"bias_activation_fusion", "bias_gelu_fusion"},
    {"fp8_param", "fp8_param_gather"},
    {"fp4_param", "fp4_param_gather"},
    {"grad_reduce_in_fp32", "accumulate_allreduce_grads_in_fp32"},
});

/// The modules whose model classes compute nothing that their fields do not show. Those that are
/// marked have Llama's blocks by default.
constexpr auto kPlainModels =
    std::to_array<std::pair<std::string_view, bool>>({{".models.gpt.", false},
                                                      {".models.gpt_provider.", false},
                                                      {".gpt.model.base.", false},
                                                      {".models.llama.", true},
                                                      {".models.mistral.", true},
                                                      {".models.qwen.", true},
                                                      {".gpt.model.llama.", true},
                                                      {".gpt.model.mistral.", true},
                                                      {".gpt.model.mixtral.", true},
                                                      {".gpt.model.qwen2.", true},
                                                      {".gpt.model.qwen3.", true}});
/// The modules of Megatron-Bridge of which the same is true. Bridge saves all of a class's fields.
constexpr auto kBridgeModules = std::to_array<std::string_view>(
    {"bailing",     "deepseek",  "ernie", "exaone",     "glm",
     "glm_moe_dsa", "gpt_oss",   "hy_v3", "hybrid",     "hybrid_mla_provider",
     "kimi",        "mamba",     "mimo",  "minimax_m2", "mla_provider",
     "nemotron",    "nemotronh", "olmoe", "qwen_vl",    "sarvam"});

/// The last part of a `_target_`, such as "silu" or "bfloat16".
std::string_view target_name(const Settings& object) {
  const std::string_view target = object.text("_target_");
  return target.substr(target.rfind('.') + 1);
}

/// The fields of the sections under the names of `args`. The first that is not None wins.
Settings fields_of(std::span<const Settings> sections) {
  const auto arena = std::make_shared<Arena>();
  arena->keep(sections[0].document().arena);
  const Value fields = arena->dict();
  std::set<std::string_view> seen;
  for (const Settings& section : sections) {
    for (const auto& [key, value] : section.document().root.fields()) {
      if (!key.is(Value::Kind::kString) || value.is_none() || value.is_mapping()) continue;
      const auto* renamed =
          std::ranges::find(kRenamed, key.text(), [](auto row) { return row.first; });
      const std::string_view name = renamed != kRenamed.end() ? renamed->second : key.text();
      if (!name.starts_with('_') && seen.insert(name).second) arena->insert(fields, name, value);
    }
  }
  return {{arena, fields}, sections[0].where()};
}

/// A field that the file lacks has the default of the model's class.
void add_blocks(const Settings& transformer, const Settings& fields, bool is_like_llama,
                ArgsEditor& args) {
  const bool is_gated =
      fields.has("gated_linear_unit") ? fields.is_set("gated_linear_unit") : is_like_llama;
  // Newer releases of Bridge give a function by its name alone.
  std::string_view function = is_like_llama ? "silu" : "gelu";
  if (transformer.get("activation_func").is(Value::Kind::kString)) {
    function = transformer.text("activation_func");
  } else if (transformer.has("activation_func")) {
    function = target_name(transformer.section("activation_func"));
  }
  args.set("activation_func", {});
  args.set_flag("swiglu", is_gated && function == "silu");
  args.set_flag("quick_geglu", is_gated && function == "quick_gelu");
  args.set_flag("squared_relu", !is_gated && function == "squared_relu");
  args.set_flag("gated_linear_unit", is_gated);
  if (is_gated ? !is_one_of(function, {"silu", "quick_gelu"})
               : !is_one_of(function, {"gelu", "squared_relu"}))
    args.set_text("activation_func", function.empty() ? "unknown" : function);
  if (!fields.has("normalization"))
    args.set_text("normalization", is_like_llama ? "RMSNorm" : "LayerNorm");
  if (!fields.has("position_embedding_type"))
    args.set_text("position_embedding_type", is_like_llama ? "rope" : "learned_absolute");
  // Each size of a model has its own default, so this one stays unknown.
  if (!fields.has("rotary_base")) args.set("rotary_base", {});
  args.set_flag("group_query_attention", fields.has("num_query_groups"));
  args.set_flag("untie_embeddings_and_output_weights",
                !fields.is_set("share_embeddings_and_output_weights"));
}

/// Megatron's own script pads in the tokenizer, and gives the model the padded size. Bridge gives
/// the model the number of tokens, and says whether to pad it.
void add_vocabulary(const Settings& tokenizer, const Settings& fields, ArgsEditor& args) {
  if (tokenizer.is_set("pad_vocab_size") && tokenizer.has("padded_vocab_size")) {
    args.set_count("vocab_size", tokenizer.count("vocab_size"));
  } else if (fields.has("should_pad_vocab") && !fields.is_set("should_pad_vocab")) {
    args.set_count("make_vocab_size_divisible_by", 1);
  }
}

/// NeMo and the first releases of Bridge apply Llama 3's scaling themselves, by fields of their
/// own.
void add_rope_scaling(const Settings& fields, ArgsEditor& args) {
  if (!fields.has("scale_factor")) return;
  args.set_flag("use_rope_scaling", true);
  args.set_number("rope_scaling_factor", fields.number("scale_factor"));
}

/// Bridge's classes for Gemma compute more than their fields say. Returns whether it is one of
/// them.
bool add_gemma(std::string_view class_name, const Settings& fields, ArgsEditor& args) {
  if (!is_one_of(class_name, {"GemmaModelProvider", "Gemma2ModelProvider", "Gemma3ModelProvider"}))
    return false;
  args.set_flag(kScalesEmbeddingsKey, true);
  if (class_name.starts_with("Gemma2")) args.set_count("window_attn_skip_freq", 2);
  if (!class_name.starts_with("Gemma3")) return true;
  const Dims period = fields.get("interleaved_attn_pattern").dims();
  args.set_count("window_attn_skip_freq",
                 std::accumulate(period.begin(), period.end(), int64_t{0}, checked_add));
  args.set("window_size", args.arena().integers({fields.required_count("window_size") - 1, 0}));
  args.set(kLocalRotaryBaseKey, fields.get("rotary_base").at(0));
  args.set("rotary_base", fields.get("rotary_base").at(1));
  args.set_number(kLinearRopeScalingKey, fields.number("rope_scaling_factor"));
  args.set_flag("use_rope_scaling", false);
  return true;
}

bool is_plain_model_of_bridge(std::string_view model_class) {
  return std::ranges::any_of(kBridgeModules, [&](std::string_view module) {
    return model_class.starts_with(formatted("megatron.bridge.models.{}.", module));
  });
}

}  // namespace

std::string_view config_field_for(std::string_view key) {
  const auto* row = std::ranges::find(kRenamed, key, [](auto one) { return one.second; });
  return row != kRenamed.end() ? row->first : key;
}

std::optional<Document> args_from_run_config(const Settings& config) {
  const Settings model = config.section(config.has("model") ? "model" : "config");
  const Settings transformer = model.has("transformer") ? model.section("transformer") : model;
  const Settings tokenizer = config.section("tokenizer");
  const std::array sections{config.section("ddp"),       model,     transformer,
                            config.section("optimizer"), tokenizer, config.section("train")};
  const Settings fields = fields_of(sections);
  if (!fields.has("num_attention_heads")) return std::nullopt;

  ArgsEditor args(fields.document());
  args.set_flag(kFromRunConfigKey, true);
  const std::string_view model_class = (model.has("_target_") ? model : config).text("_target_");
  const auto* plain = std::ranges::find_if(
      kPlainModels, [&](const auto& row) { return contains(model_class, row.first); });
  if (plain == kPlainModels.end() && !is_plain_model_of_bridge(model_class) &&
      !add_gemma(target_name(model), fields, args))
    args.set_text("model_class", model_class.empty() ? "unknown" : model_class);
  add_blocks(transformer, fields, plain != kPlainModels.end() && plain->second, args);
  add_vocabulary(tokenizer, fields, args);
  add_rope_scaling(fields, args);
  if (!fields.has("num_layers") && !hybrid_pattern_in(fields).empty()) {
    const std::string_view pattern = hybrid_pattern_in(fields);
    args.set_count("num_layers", std::ssize(pattern) - std::ranges::count(pattern, '|'));
  }

  // These may be objects, whose mere presence is what counts.
  for (const char* key : {"wide_residual", "pipeline_model_parallel_layout"}) {
    if (transformer.get(key).is_mapping()) args.set_flag(key, true);
  }
  if (const std::string_view dtype = target_name(transformer.section("params_dtype"));
      is_one_of(dtype, {"float32", "bfloat16", "float16"}))
    args.set("params_dtype", args.arena().global("torch", dtype));
  if (target_name(model.section("transformer_layer_spec")) == "local_layer_spec") {
    args.set_text("transformer_impl", "local");
  } else if (!fields.has("transformer_impl")) {
    args.set_text("transformer_impl", "transformer_engine");
  }
  args.set_flag("data_parallel_random_init",
                config.section("rng").is_set("data_parallel_random_init"));
  return args.finish();
}

}  // namespace reshard
