#include "models/decoder/hf_config.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "state/tied_head.h"

namespace reshard {
namespace {

/// The defaults are transformers' own, for configs that leave a setting out.
struct ModelType {
  std::string_view name;
  std::string_view class_name;
  double norm_epsilon = 1e-6;
  double rope_base = 1e4;
  int64_t experts_per_token = 0;
};

constexpr auto kModelTypes = std::to_array<ModelType>({
    {"llama", "LlamaForCausalLM"},
    {"mistral", "MistralForCausalLM"},
    {"qwen2", "Qwen2ForCausalLM"},
    {"qwen3", "Qwen3ForCausalLM"},
    {"mixtral", "MixtralForCausalLM", 1e-5, 1e6, 2},
    {"qwen3_moe", "Qwen3MoeForCausalLM", 1e-6, 1e4, 8},
    {"gpt2", "GPT2LMHeadModel", 1e-5},
});

/// Megatron takes only the factor of Llama 3's scaling, and has these built in.
constexpr auto kLlama3Scaling = std::to_array<std::pair<std::string_view, double>>(
    {{"low_freq_factor", 1}, {"high_freq_factor", 4}});
constexpr int64_t kLlama3Positions = 8192;

const ModelType* find_type(std::string_view name) {
  const auto* const type = std::ranges::find(kModelTypes, name, &ModelType::name);
  return type == kModelTypes.end() ? nullptr : type;
}

void read_gpt2(const Settings& config, const ModelType& type, Architecture& model) {
  model.is_gpt2 = true;
  model.layers = config.count("n_layer").value_or(12);
  model.hidden_size = config.count("n_embd").value_or(768);
  model.heads = model.query_groups = config.count("n_head").value_or(12);
  model.head_size = model.hidden_size / model.heads;
  model.max_positions = config.count("n_positions");
  model.norm_epsilon = config.number("layer_norm_epsilon").value_or(type.norm_epsilon);
  const std::string_view activation = config.text("activation_function");
  model.has_tanh_gelu = is_one_of(activation, {"", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  if (model.has_tanh_gelu == false && activation != "gelu")
    model.obstacles.push_back(formatted("activation_function = {}", activation));
  if (config.has("scale_attn_weights") && !config.is_set("scale_attn_weights"))
    model.obstacles.emplace_back("scale_attn_weights = false");
  if (config.is_set("scale_attn_by_inverse_layer_idx"))
    model.obstacles.emplace_back("scale_attn_by_inverse_layer_idx");
}

/// transformers 5 keeps in rope_parameters what 4 has in rope_theta and rope_scaling.
void read_rope(const Settings& config, const ModelType& type, Architecture& model) {
  const char* key = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Settings rope = config.section(key);
  model.rope_base = type.rope_base;
  for (const Settings& place : {config, config.section("rope_parameters"), rope}) {
    if (place.has("rope_theta")) model.rope_base = place.number("rope_theta");
  }
  const std::string_view kind = rope.text(rope.has("rope_type") ? "rope_type" : "type");
  const auto is_usual = [&](const auto& fixed) { return rope.number(fixed.first) == fixed.second; };
  if (is_one_of(kind, {"", "default"})) {
    model.rope_scaling = 1;
  } else if (kind == "llama3" && std::ranges::all_of(kLlama3Scaling, is_usual) &&
             rope.count("original_max_position_embeddings") == kLlama3Positions) {
    model.rope_scaling = rope.number("factor");
  } else {
    model.obstacles.push_back(formatted("{} of type {} with these values", key, kind));
  }
  for (const Settings* place : {&config, &rope}) {
    if (place->number("partial_rotary_factor").value_or(1) != 1)
      model.obstacles.emplace_back("partial_rotary_factor");
  }
}

void read_llama(const Settings& config, const ModelType& type, Architecture& model) {
  model.layers = config.required_count("num_hidden_layers");
  model.hidden_size = config.required_count("hidden_size");
  model.heads = config.required_count("num_attention_heads");
  model.query_groups = config.count("num_key_value_heads").value_or(model.heads);
  model.head_size = config.count("head_dim")
                        .value_or(type.name == "qwen3" ? 128 : model.hidden_size / model.heads);
  model.max_positions = config.count("max_position_embeddings");
  model.norm_epsilon = config.number("rms_norm_eps").value_or(type.norm_epsilon);
  model.mlp_width = config.count("intermediate_size");
  read_rope(config, type, model);
  if (!is_one_of(config.text("hidden_act"), {"", "silu", "swish"}))
    model.obstacles.push_back(formatted("hidden_act = {}", config.text("hidden_act")));
  for (const char* key : {"use_sliding_window", "quantization_config"}) {
    if (config.is_set(key)) model.obstacles.emplace_back(key);
  }
  model.window = 0;
  if (is_one_of(type.name, {"mistral", "mixtral"})) {
    const bool has_default =
        type.name == "mistral" && !config.document().root.find("sliding_window");
    model.window = config.count("sliding_window").value_or(has_default ? 4096 : 0);
  }
  if (type.experts_per_token == 0) return;
  model.experts_per_token = config.count("num_experts_per_tok").value_or(type.experts_per_token);
  model.normalizes_routing = type.name == "mixtral" || config.is_set("norm_topk_prob");
}

class ConfigWriter {
 public:
  ConfigWriter(const Architecture& architecture, const Anatomy& anatomy)
      : model_(architecture), anatomy_(anatomy), type_(model_type_for(architecture, anatomy)) {}

  Document write() && {
    put("architectures", arena_->list({arena_->string(find_type(type_)->class_name)}));
    put("model_type", arena_->string(type_));
    put_count("vocab_size", anatomy_.vocabulary_rows);
    put_flag("tie_word_embeddings", model_.is_tied);
    if (model_.is_gpt2) {
      write_gpt2();
    } else {
      write_llama();
      write_rope();
      if (anatomy_.experts > 0) write_experts();
    }
    return {arena_, root_};
  }

 private:
  void write_gpt2() {
    put_count("n_embd", model_.hidden_size);
    put_count("n_layer", model_.layers);
    put_count("n_head", model_.heads);
    put_count("n_inner", anatomy_.mlp_width);
    put_count("n_positions", known(model_.max_positions, "the number of positions"));
    put("layer_norm_epsilon", arena_->real(known(model_.norm_epsilon, "the norms' epsilon")));
    put("activation_function",
        arena_->string(known(model_.has_tanh_gelu, "the activation") ? "gelu_new" : "gelu"));
  }

  void write_llama() {
    put_count("hidden_size", model_.hidden_size);
    const int64_t idle_width = type_ == "mixtral"
                                   ? anatomy_.expert_width
                                   : model_.mlp_width.value_or(anatomy_.expert_width);
    put_count("intermediate_size", anatomy_.mlp_width > 0 ? anatomy_.mlp_width : idle_width);
    put_count("num_hidden_layers", model_.layers);
    put_count("num_attention_heads", model_.heads);
    put_count("num_key_value_heads", model_.query_groups);
    put_count("head_dim", model_.head_size);
    put("hidden_act", arena_->string("silu"));
    put("rms_norm_eps", arena_->real(known(model_.norm_epsilon, "the norms' epsilon")));
    if (model_.max_positions) put_count("max_position_embeddings", *model_.max_positions);
    if (model_.window.value_or(0) > 0) {
      throw unsupported("{}: window_size is set, which only some architectures have", model_.source)
          .with_hint(message("pass {} with a Mistral model that has the same sliding_window",
                             option::kLike));
    }
    if (type_ == "mixtral") put("sliding_window", {});
    if (type_ != "llama") return;
    put_flag("attention_bias", anatomy_.has_bias);
    put_flag("mlp_bias", anatomy_.has_bias);
  }

  /// In the spelling of transformers 4, which 5 reads too.
  void write_rope() {
    put("rope_theta", arena_->real(known(model_.rope_base, "the rotary base")));
    const double factor = known(model_.rope_scaling, "the factor behind use_scaled_rope");
    if (factor == 1) return;
    const Value scaling =
        arena_->dict({{"rope_type", arena_->string("llama3")},
                      {"factor", arena_->real(factor)},
                      {"original_max_position_embeddings", arena_->integer(kLlama3Positions)}});
    for (const auto& [key, value] : kLlama3Scaling)
      arena_->insert(scaling, key, arena_->real(value));
    put("rope_scaling", scaling);
  }

  void write_experts() {
    put_count(type_ == "mixtral" ? "num_local_experts" : "num_experts", anatomy_.experts);
    put_count("num_experts_per_tok", known(model_.experts_per_token, "the experts for each token"));
    if (type_ == "mixtral") return;
    put_count("moe_intermediate_size", anatomy_.expert_width);
    put_flag("norm_topk_prob", known(model_.normalizes_routing, "the router's normalization"));
    put("mlp_only_layers", arena_->integers(anatomy_.dense_layers));
  }

  template <typename T>
  T known(const std::optional<T>& setting, std::string_view what) const {
    if (setting) return *setting;
    throw ambiguous("{}: it does not record {}", model_.source, what)
        .with_hint(
            message("pass {} with a folder that has the model's config.json", option::kLike));
  }
  void put(std::string_view key, Value value) { arena_->insert(root_, key, value); }
  void put_count(std::string_view key, int64_t count) { put(key, arena_->integer(count)); }
  void put_flag(std::string_view key, bool flag) { put(key, Arena::boolean(flag)); }

  const Architecture& model_;
  const Anatomy& anatomy_;
  std::string type_;
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  Value root_ = arena_->dict();
};

}  // namespace

bool is_translatable(std::string_view model_type) { return find_type(model_type) != nullptr; }

Architecture architecture_in_config(const Settings& config) {
  const ModelType* type = find_type(config.text("model_type"));
  if (type == nullptr) {
    std::vector<std::string> names;
    names.reserve(kModelTypes.size());
    for (const ModelType& known : kModelTypes) names.emplace_back(known.name);
    throw unsupported("{}: its model_type is '{}', and names are translated only for {}",
                      config.where(), config.text("model_type"), join(names, ", "));
  }
  Architecture model{.vocabulary = config.count("vocab_size"),
                     .is_tied = ties_head(config.document().root),
                     .source = config.where()};
  (type->name == "gpt2" ? read_gpt2 : read_llama)(config, *type, model);
  return model;
}

std::string model_type_for(const Architecture& architecture, const Anatomy& anatomy) {
  const auto require = [&](bool holds, std::string_view combination) {
    if (holds) return;
    throw unsupported("{}: none of the architectures that are translated has {}",
                      architecture.source, combination);
  };
  if (architecture.is_gpt2) {
    require(anatomy.has_bias, "learned positions without biases (add_bias_linear)");
    require(!anatomy.has_qk_norm && anatomy.experts == 0 &&
                architecture.query_groups == architecture.heads &&
                architecture.heads * architecture.head_size == architecture.hidden_size,
            "learned positions with qk_layernorm, experts, query groups or other kv_channels");
    return "gpt2";
  }
  if (anatomy.experts == 0 && !anatomy.has_qk_norm)
    return anatomy.has_qkv_bias && !anatomy.has_bias ? "qwen2" : "llama";
  require(!anatomy.has_qkv_bias, "biases (add_qkv_bias) with qk_layernorm or experts");
  if (anatomy.has_qk_norm) return anatomy.experts > 0 ? "qwen3_moe" : "qwen3";
  require(anatomy.dense_layers.empty(), "dense layers (moe_layer_freq) without qk_layernorm");
  require(architecture.normalizes_routing != false, "moe_router_pre_softmax without qk_layernorm");
  return "mixtral";
}

Document config_for(const Architecture& architecture, const Anatomy& anatomy) {
  return ConfigWriter(architecture, anatomy).write();
}

}  // namespace reshard
