#include "models/families/families.h"

#include <cmath>

#include "base/text.h"
#include "state/settings.h"

namespace reshard {
namespace {

using Sizes = Architecture;
using Zero = SizeKey::Zero;
using Form = LayersKey::Form;

// The parts that several families share.

/// Starts a family that has Llama's blocks, and the features of `more`.
ModelFamily like_llama(std::string_view model_type, std::string_view class_name, Features more = {},
                       double norm_epsilon = 1e-6) {
  using enum Feature;
  more.add({kRotaryPositions, kRmsNorm, kGatedMlp});
  return {model_type,
          class_name,
          more,
          {kGroupedQueries, kOwnHeadSize},
          {.sizes = {{"hidden_size", &Sizes::hidden_size, SizeKey::kRequired},
                     {"intermediate_size", &Sizes::mlp_width},
                     {"num_hidden_layers", &Sizes::layers, SizeKey::kRequired},
                     {"num_attention_heads", &Sizes::heads, SizeKey::kRequired},
                     {"num_key_value_heads", &Sizes::query_groups},
                     {"head_dim", &Sizes::head_size},
                     {"max_position_embeddings", &Sizes::max_positions}},
           .numbers = {{"rms_norm_eps", &Sizes::norm_epsilon, norm_epsilon}},
           .refused = {{"use_sliding_window", false}}}};
}

ModelFamily renamed(ModelFamily family, std::string_view model_type, std::string_view class_name) {
  family.model_type = model_type;
  family.class_name = class_name;
  return family;
}

void set_head_size(ModelFamily& family, int64_t fallback) {
  family.keys.sizes.push_back({"head_dim", &Sizes::head_size, fallback});
}

/// Adds a key that turns a feature on, or with `is_negated` off.
void add_choice(ModelFamily& family, const FeatureKey& key) {
  family.optional.set(key.feature);
  family.keys.features.push_back(key);
}

void add_experts(ModelFamily& family, std::string_view count_key, int64_t per_token,
                 std::string_view width_key = "moe_intermediate_size") {
  family.required.set(Feature::kExperts);
  append(family.keys.sizes, {{count_key, &Sizes::experts},
                             {"num_experts_per_tok", &Sizes::experts_per_token, per_token},
                             {width_key, &Sizes::expert_width}});
}

void add_normalized_routing(ModelFamily& family, bool fallback) {
  add_choice(family,
             {"norm_topk_prob", Feature::kUnnormalizedRouting, fallback, /*is_negated=*/true});
}

/// Adds one shared expert, whose width the key counts in multiples of a routed expert's.
void add_shared_experts(ModelFamily& family, std::string_view key) {
  family.required.set(Feature::kSharedExpert);
  family.keys.sizes.push_back(
      {key, &Sizes::shared_expert_width, 0, Zero::kZero, &Sizes::expert_width});
}

void add_expert_groups(ModelFamily& family, double scale, int64_t groups = 1, int64_t chosen = 1) {
  append(family.keys.sizes, {{"n_group", &Sizes::expert_groups, groups},
                             {"topk_group", &Sizes::groups_per_token, chosen}});
  family.keys.numbers.push_back({"routed_scaling_factor", &Sizes::routed_scale, scale});
}

void add_dense_layers(ModelFamily& family, std::vector<LayersKey> keys) {
  family.optional.set(Feature::kDenseLayers);
  append(family.keys.layers, std::move(keys));
}

LayersKey first_dense(int64_t fallback, std::string_view key = "first_k_dense_replace") {
  return {key, &Sizes::dense_layers, Form::kFirst, fallback};
}

LayersKey dense_kinds() {
  return {"mlp_layer_types", &Sizes::dense_layers, Form::kKinds, 0, "dense", "sparse"};
}

void add_windows(ModelFamily& family, int64_t window, int64_t period,
                 std::string_view period_key = "") {
  family.keys.window = window;
  append(family.keys.layers, {{"layer_types", &Sizes::windowed_layers, Form::kKinds, 0,
                               "sliding_attention", "full_attention"},
                              {period_key, &Sizes::windowed_layers, Form::kPeriod, period}});
}

/// Adds multi-token prediction in layers that count on after the others.
void add_mtp(ModelFamily& family, std::string_view last_norm = "shared_head.norm.@") {
  family.optional.set(Feature::kMultiTokenPrediction);
  family.keys.sizes.push_back({"num_nextn_predict_layers", &Sizes::mtp_layers, 0, Zero::kZero});
  family.naming.in_layers.add(last_norm, "final_layernorm.@");
}

/// Adds one step of multi-token prediction in a module of its own, as Qwen has it.
void add_mtp_module(ModelFamily& family, std::string_view key) {
  family.optional.set(Feature::kMultiTokenPrediction);
  family.keys.sizes.push_back({key, &Sizes::mtp_layers, 0, Zero::kZero});
  family.most_mtp_layers = 1;
  family.naming.mtp_layers = kMtpStack;
  family.naming.names = {{"mtp.fc.@", "mtp.layers.0.eh_proj.@"},
                         {"mtp.pre_fc_norm_embedding.@", "mtp.layers.0.enorm.@"},
                         {"mtp.pre_fc_norm_hidden.@", "mtp.layers.0.hnorm.@"},
                         {"mtp.norm.@", "mtp.layers.0.final_layernorm.@"}};
}

void add_latent_attention(ModelFamily& family, int64_t query_rank, int64_t key_size = 128,
                          int64_t value_size = 128) {
  family.required.set(Feature::kLatentAttention);
  family.optional.set(Feature::kQueryRank);
  std::erase_if(family.keys.sizes, [](const SizeKey& row) { return row.key == "head_dim"; });
  append(family.keys.sizes, {{"q_lora_rank", &Sizes::query_rank, query_rank, Zero::kNone},
                             {"kv_lora_rank", &Sizes::key_value_rank, 512},
                             {"qk_nope_head_dim", &Sizes::head_size, key_size},
                             {"qk_rope_head_dim", &Sizes::rotary_head_size, 64},
                             {"v_head_dim", &Sizes::value_head_size, value_size}});
  family.keys.refused.emplace_back("rope_interleave", true);
}

/// Starts a family with DeepSeek-V3's router and a shared expert.
ModelFamily with_sigmoid_router(std::string_view model_type, std::string_view class_name,
                                double norm_epsilon, std::string_view count_key, int64_t per_token,
                                std::string_view shared_key) {
  ModelFamily family = like_llama(model_type, class_name,
                                  {Feature::kSigmoidRouter, Feature::kExpertBias}, norm_epsilon);
  add_experts(family, count_key, per_token);
  add_shared_experts(family, shared_key);
  return family;
}

/// Names the experts' projections as Meta does, in a module called block_sparse_moe.
void name_experts_as_mixtral(ModelFamily& family) {
  family.naming.in_layers = {
      {"block_sparse_moe.gate.@", "mlp.gate.@"},
      {"block_sparse_moe.e_score_correction_bias", "mlp.gate.e_score_correction_bias"},
      {"block_sparse_moe.experts.#.w1.@", "mlp.experts.#.gate_proj.@"},
      {"block_sparse_moe.experts.#.w3.@", "mlp.experts.#.up_proj.@"},
      {"block_sparse_moe.experts.#.w2.@", "mlp.experts.#.down_proj.@"}};
}

/// Makes a multimodal family of a language model.
ModelFamily with_tower(ModelFamily family, std::string_view model_type, Tower tower) {
  family = renamed(std::move(family), model_type, "");
  family.tower = tower;
  if (tower == Tower::kCopied) return family;
  family.naming.layers = "model.language_model.layers.";
  family.naming.names.add("model.language_model.embed_tokens.@", "model.embed_tokens.@");
  family.naming.names.add("model.language_model.norm.@", "model.norm.@");
  return family;
}

// Meta, Mistral and OpenAI.

ModelFamily llama() {
  ModelFamily family = like_llama("llama", "LlamaForCausalLM");
  add_choice(family, {"attention_bias", Feature::kLinearBias});
  add_choice(family, {"mlp_bias", Feature::kLinearBias});
  return family;
}

ModelFamily mistral() {
  ModelFamily family = like_llama("mistral", "MistralForCausalLM");
  family.keys.window = 4096;
  return family;
}

ModelFamily mixtral() {
  ModelFamily family = like_llama("mixtral", "MixtralForCausalLM", {}, 1e-5);
  add_experts(family, "num_local_experts", 2, "intermediate_size");
  name_experts_as_mixtral(family);
  family.keys.rope_base = 1e6;
  family.keys.window = 0;
  return family;
}

ModelFamily gpt2() {
  using enum Feature;
  return {.model_type = "gpt2",
          .class_name = "GPT2LMHeadModel",
          .required = {kLearnedPositions, kLayerNorm, kPlainMlp, kLinearBias},
          .keys = {.sizes = {{"n_embd", &Sizes::hidden_size, 768},
                             {"n_layer", &Sizes::layers, 12},
                             {"n_head", &Sizes::heads, 12},
                             {"n_inner", &Sizes::mlp_width},
                             {"n_positions", &Sizes::max_positions}},
                   .numbers = {{"layer_norm_epsilon", &Sizes::norm_epsilon, 1e-5}},
                   .refused = {{"scale_attn_weights", true},
                               {"scale_attn_by_inverse_layer_idx", false}},
                   .activation = "activation_function"},
          .naming = {.names = {{"transformer.wte.@", "model.embed_tokens.@"},
                               {"transformer.wpe.@", "model.embed_positions.@"},
                               {"transformer.ln_f.@", "model.norm.@"}},
                     .layers = "transformer.h.",
                     .in_layers = {{"ln_1.@", "input_layernorm.@"},
                                   {"ln_2.@", "post_attention_layernorm.@"},
                                   {"attn.c_attn.@", "self_attn.qkv_proj.@"},
                                   {"attn.c_proj.@", "self_attn.o_proj.@"},
                                   {"mlp.c_fc.@", "mlp.up_proj.@"},
                                   {"mlp.c_proj.@", "mlp.down_proj.@"}},
                     .fusions = {{"qkv_proj", {"q_proj", "k_proj", "v_proj"}}},
                     .lists_all_names = true,
                     .is_transposed = true,
                     .optional_prefix = "transformer."}};
}

ModelFamily gpt_oss() {
  using enum Feature;
  ModelFamily family =
      like_llama("gpt_oss", "GptOssForCausalLM", {kClampedGate, kLinearBias, kSinks}, 1e-5);
  add_experts(family, "num_local_experts", 4, "intermediate_size");
  add_windows(family, 128, 2);
  set_head_size(family, 64);
  family.keys.numbers.push_back({"swiglu_limit", &Sizes::gate_limit, 7});
  family.keys.rope_base = 150000;
  family.keys.default_scaling = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                                    "original_max_position_embeddings": 4096})";
  family.naming.in_layers = {{"mlp.router.@", "mlp.gate.@"}};
  family.naming.stacks = {{"gate_up_proj", {"gate_proj.weight", "up_proj.weight"}, "E C RM"},
                          {"gate_up_proj_bias", {"gate_proj.bias", "up_proj.bias"}, "E RM"},
                          {"down_proj", {"down_proj.weight"}, "E C RM"},
                          {"down_proj_bias", {"down_proj.bias"}, "E RM"}};
  return family;
}

// Qwen, and MiMo, which is built on it.

ModelFamily qwen2() { return like_llama("qwen2", "Qwen2ForCausalLM", {Feature::kQkvBias}); }

ModelFamily qwen3() {
  ModelFamily family = like_llama("qwen3", "Qwen3ForCausalLM", {Feature::kQkNorm});
  set_head_size(family, 128);
  return family;
}

void add_experts_of_qwen(ModelFamily& family, int64_t per_token, bool is_normalized) {
  add_experts(family, "num_experts", per_token);
  add_normalized_routing(family, is_normalized);
  add_dense_layers(family, {{"mlp_only_layers", &Sizes::dense_layers, Form::kNumbers},
                            {"decoder_sparse_step", &Sizes::dense_layers, Form::kPeriod, 1}});
}

void add_gated_shared_expert(ModelFamily& family) {
  family.required.add({Feature::kSharedExpert, Feature::kSharedExpertGate});
  family.keys.sizes.push_back({"shared_expert_intermediate_size", &Sizes::shared_expert_width});
  family.naming.in_layers.add("mlp.shared_expert.*", "mlp.shared_experts.*");
}

ModelFamily qwen2_moe() {
  ModelFamily family = like_llama("qwen2_moe", "Qwen2MoeForCausalLM");
  add_choice(family, {"qkv_bias", Feature::kQkvBias, true});
  add_experts_of_qwen(family, 4, /*is_normalized=*/false);
  add_gated_shared_expert(family);
  return family;
}

ModelFamily qwen3_moe() {
  ModelFamily family = like_llama("qwen3_moe", "Qwen3MoeForCausalLM", {Feature::kQkNorm});
  add_experts_of_qwen(family, 8, /*is_normalized=*/false);
  return family;
}

ModelFamily with_delta_net(std::string_view model_type, std::string_view class_name,
                           std::vector<FusedModule> inputs) {
  using enum Feature;
  ModelFamily family =
      like_llama(model_type, class_name, {kQkNorm, kGatedAttention, kDeltaNet, kZeroCentredNorms});
  set_head_size(family, 256);
  append(family.keys.sizes, {{"linear_num_key_heads", &Sizes::linear_key_heads, 16},
                             {"linear_key_head_dim", &Sizes::linear_key_size, 128},
                             {"linear_num_value_heads", &Sizes::linear_value_heads, 32},
                             {"linear_value_head_dim", &Sizes::linear_value_size, 128},
                             {"linear_conv_kernel_dim", &Sizes::convolution_width, 4}});
  family.keys.layers = {
      {"layer_types", &Sizes::delta_layers, Form::kKinds, 0, "linear_attention", "full_attention"},
      {"full_attention_interval", &Sizes::delta_layers, Form::kPeriod, 4}};
  family.keys.rotary_share = 0.25;
  add_mtp_module(family, "mtp_num_hidden_layers");
  family.naming.fusions = std::move(inputs);
  family.naming.fusions.push_back({"q_proj", {"q_proj", "q_gate"}, &Sizes::heads});
  return family;
}

ModelFamily qwen3_next() {
  ModelFamily family =
      with_delta_net("qwen3_next", "Qwen3NextForCausalLM",
                     {{"in_proj_qkvz",
                       {"in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"},
                       &Sizes::linear_key_heads},
                      {"in_proj_ba", {"in_proj_b", "in_proj_a"}, &Sizes::linear_key_heads}});
  add_experts_of_qwen(family, 10, /*is_normalized=*/true);
  add_gated_shared_expert(family);
  return family;
}

ModelFamily qwen3_5_text() {
  return with_delta_net("qwen3_5_text", "Qwen3_5ForCausalLM",
                        {{"in_proj_qkv", {"in_proj_q", "in_proj_k", "in_proj_v"}}});
}

ModelFamily qwen3_5_moe_text() {
  ModelFamily family = renamed(qwen3_5_text(), "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM");
  add_experts(family, "num_experts", 8);
  add_gated_shared_expert(family);
  family.naming.stacks = {{"gate_up_proj", {"gate_proj.weight", "up_proj.weight"}, "E MR C"},
                          {"down_proj", {"down_proj.weight"}, "E MR C"}};
  family.naming.stacking = Naming::Stacking::kNever;
  return family;
}

ModelFamily qwen2_5_vl() {
  ModelFamily family = with_tower(qwen2(), "qwen2_5_vl", Tower::kCopied);
  family.keys.numbers[0].fallback = 1e-5;
  family.keys.rope_base = 1e6;
  return family;
}

ModelFamily qwen3_vl() {
  ModelFamily family = with_tower(qwen3(), "qwen3_vl", Tower::kRebuilt);
  family.keys.rope_base = 5e5;
  return family;
}

ModelFamily qwen3_vl_moe() {
  ModelFamily family = with_tower(qwen3_moe(), "qwen3_vl_moe", Tower::kRebuilt);
  // Its router always normalizes.
  family.keys.features.clear();
  family.optional.set(Feature::kUnnormalizedRouting, false);
  family.keys.sizes.push_back({"num_experts_per_tok", &Sizes::experts_per_token, 4});
  family.keys.rope_base = 5e5;
  family.naming.stacks = {{"gate_up_proj", {"gate_proj.weight", "up_proj.weight"}, "E MR C"},
                          {"down_proj", {"down_proj.weight"}, "E MR C"}};
  family.naming.may_transpose_stacks = true;
  return family;
}

ModelFamily mimo() {
  ModelFamily family = renamed(qwen2(), "mimo", "");
  add_mtp(family, "final_layernorm.@");
  family.naming.mtp_layers = "model.mtp_layers.";
  family.naming.in_layers = {{"token_layernorm.@", "enorm.@"},
                             {"hidden_layernorm.@", "hnorm.@"},
                             {"input_proj.@", "eh_proj.@"}};
  family.naming.has_hidden_state_first = true;
  return family;
}

// DeepSeek, and the families that took its router or its attention.

ModelFamily deepseek_v2() {
  ModelFamily family =
      like_llama("deepseek_v2", "DeepseekV2ForCausalLM", {Feature::kUnnormalizedRouting});
  add_latent_attention(family, 1536);
  add_experts(family, "n_routed_experts", 0);
  add_shared_experts(family, "n_shared_experts");
  add_expert_groups(family, 1);
  add_dense_layers(family, {first_dense(0)});
  // transformers does not normalize, whatever this says.
  family.keys.refused.emplace_back("norm_topk_prob", false);
  family.keys.fixed = {{"scoring_func", "softmax"}};
  family.keys.scores_per_group = 1;
  family.keys.has_topk_method = true;
  return family;
}

/// Starts a family with the keys that DeepSeek-V3 has for its experts.
ModelFamily like_deepseek(std::string_view model_type, std::string_view class_name,
                          double norm_epsilon, int64_t per_token) {
  ModelFamily family = with_sigmoid_router(model_type, class_name, norm_epsilon, "n_routed_experts",
                                           per_token, "n_shared_experts");
  add_normalized_routing(family, true);
  add_mtp(family);
  // transformers has these built in, but the makers' own code and vLLM read them.
  family.keys.fixed = {{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}};
  return family;
}

ModelFamily deepseek_v3() {
  ModelFamily family = like_deepseek("deepseek_v3", "DeepseekV3ForCausalLM", 1e-6, 8);
  add_latent_attention(family, 1536);
  add_expert_groups(family, 2.5, 8, 4);
  add_dense_layers(family, {first_dense(3)});
  return family;
}

ModelFamily glm4_moe() {
  ModelFamily family = like_deepseek("glm4_moe", "Glm4MoeForCausalLM", 1e-5, 8);
  add_choice(family, {"attention_bias", Feature::kQkvBias});
  add_choice(family, {"use_qk_norm", Feature::kQkNorm});
  add_expert_groups(family, 1);
  add_dense_layers(family, {first_dense(1)});
  family.keys.rotary_share = 0.5;
  return family;
}

ModelFamily glm4_moe_lite() {
  ModelFamily family = like_deepseek("glm4_moe_lite", "Glm4MoeLiteForCausalLM", 1e-5, 4);
  add_latent_attention(family, 768, 192, 256);
  add_expert_groups(family, 1.8);
  add_dense_layers(family, {dense_kinds(), first_dense(1, "")});
  return family;
}

bool has_only_own_indexers(Value kinds) {
  if (kinds.is(Value::Kind::kString))
    return kinds.text().find_first_not_of('F') == std::string_view::npos;
  return std::ranges::all_of(kinds.items(), [](Value kind) { return kind.is_string("full"); });
}

ModelFamily glm_moe_dsa() {
  using enum Feature;
  ModelFamily family = like_deepseek("glm_moe_dsa", "GlmMoeDsaForCausalLM", 1e-5, 8);
  add_latent_attention(family, 2048, 192, 256);
  add_expert_groups(family, 2.5);
  add_dense_layers(family, {dense_kinds(), first_dense(3)});
  family.required.add({kQueryRank, kIndexer, kInterleavedIndexer});
  append(family.keys.sizes, {{"index_n_heads", &Sizes::index_heads, 32},
                             {"index_head_dim", &Sizes::index_head_size, 128},
                             {"index_topk", &Sizes::indexed_tokens, 2048}});
  family.keys.refused.emplace_back("indexer_rope_interleave", true);
  // With these, a layer takes the tokens that an earlier one's indexer chose.
  family.keys.checked = {{"index_topk_freq", [](Value period) { return period.real() <= 1; }},
                         {"index_topk_pattern", has_only_own_indexers},
                         {"indexer_types", has_only_own_indexers}};
  return family;
}

ModelFamily minimax_m2() {
  using enum Feature;
  ModelFamily family =
      like_llama("minimax_m2", "MiniMaxM2ForCausalLM", {kWideQkNorm, kSigmoidRouter, kExpertBias});
  add_experts(family, "num_local_experts", 8, "intermediate_size");
  name_experts_as_mixtral(family);
  set_head_size(family, 128);
  family.keys.fixed = {{"scoring_func", "sigmoid"}};
  family.keys.rope_base = 5e6;
  family.keys.rotary_share = 1;
  return family;
}

ModelFamily hy_v3() {
  ModelFamily family =
      with_sigmoid_router("hy_v3", "HYV3ForCausalLM", 1e-5, "num_experts", 8, "num_shared_experts");
  family.required.set(Feature::kQkNorm);
  set_head_size(family, 128);
  add_dense_layers(family, {dense_kinds(), first_dense(1, "")});
  family.keys.numbers.push_back({"router_scaling_factor", &Sizes::routed_scale, 2.826});
  family.keys.rope_base = 11158840;
  family.naming.in_layers = {{"mlp.router.gate.@", "mlp.gate.@"},
                             {"mlp.expert_bias", "mlp.gate.e_score_correction_bias"},
                             {"mlp.shared_mlp.*", "mlp.shared_experts.*"}};
  add_mtp(family, "final_layernorm.@");
  return family;
}

ModelFamily bailing_moe() {
  ModelFamily family =
      with_sigmoid_router("bailing_moe", "", 1e-6, "num_experts", 8, "num_shared_experts");
  add_choice(family, {"use_qk_norm", Feature::kQkNorm, true});
  add_choice(family, {"use_qkv_bias", Feature::kQkvBias});
  add_normalized_routing(family, true);
  add_expert_groups(family, 1);
  add_dense_layers(family, {first_dense(1)});
  family.keys.fixed = {{"score_function", "sigmoid"}};
  family.keys.refused.emplace_back("norm_head", false);
  family.keys.rotary_share = 1;
  family.naming = {.names = {{"model.word_embeddings.@", "model.embed_tokens.@"}},
                   .in_layers = {{"attention.query_key_value.@", "self_attn.qkv_proj.@"},
                                 {"attention.dense.@", "self_attn.o_proj.@"},
                                 {"attention.query_layernorm.@", "self_attn.q_norm.@"},
                                 {"attention.key_layernorm.@", "self_attn.k_norm.@"},
                                 {"mlp.gate.expert_bias", "mlp.gate.e_score_correction_bias"}},
                   .fusions = {{"qkv_proj", {"q_proj", "k_proj", "v_proj"}}}};
  add_mtp(family, "final_layernorm.@");
  return family;
}

ModelFamily sarvam_mla() {
  ModelFamily family =
      with_sigmoid_router("sarvam_mla", "", 1e-6, "num_experts", 8, "num_shared_experts");
  add_latent_attention(family, 0);
  add_expert_groups(family, 2.5);
  add_dense_layers(family, {first_dense(1)});
  return family;
}

// NVIDIA.

/// Starts a family whose MLPs have a squared ReLU and no gate.
ModelFamily with_squared_relu(std::string_view model_type, std::string_view class_name,
                              Features more, std::string_view epsilon_key) {
  ModelFamily family = like_llama(model_type, class_name);
  more.add({Feature::kPlainMlp, Feature::kSquaredRelu});
  family.required = more;
  family.keys.numbers = {{epsilon_key, &Sizes::norm_epsilon, 1e-5}};
  return family;
}

ModelFamily nemotron() {
  using enum Feature;
  ModelFamily family =
      with_squared_relu("nemotron", "NemotronForCausalLM",
                        {kRotaryPositions, kLayerNorm, kZeroCentredNorms}, "norm_eps");
  family.keys.rotary_share = 0.5;
  return family;
}

/// transformers 5 saves an infinity as a dict.
bool is_unlimited(Value limits) {
  return !is_truthy(limits.at(0)) && (limits.at(1).is_mapping() || std::isinf(limits.at(1).real()));
}

ModelFamily nemotron_h() {
  using enum Feature;
  ModelFamily family = with_squared_relu("nemotron_h", "NemotronHForCausalLM", {kRmsNorm, kHybrid},
                                         "layer_norm_epsilon");
  set_head_size(family, 128);
  add_experts(family, "n_routed_experts", 2);
  add_normalized_routing(family, true);
  add_expert_groups(family, 1);
  family.required.set(kExperts, false);
  family.required.add({kSigmoidRouter, kExpertBias, kSharedExpert});
  family.optional.add({kMamba, kExperts, kDenseLayers, kLatentExperts, kMultiTokenPrediction});
  // The pattern counts the layers.
  std::ranges::find(family.keys.sizes, &Sizes::layers, &SizeKey::size)->fallback = 0;
  append(family.keys.sizes, {{"n_groups", &Sizes::linear_key_heads, 8},
                             {"ssm_state_size", &Sizes::linear_key_size, 128},
                             {"mamba_num_heads", &Sizes::linear_value_heads, 128},
                             {"mamba_head_dim", &Sizes::linear_value_size, 64},
                             {"conv_kernel", &Sizes::convolution_width, 4},
                             {"moe_shared_expert_intermediate_size", &Sizes::shared_expert_width},
                             {"moe_latent_size", &Sizes::expert_latent_size},
                             {"num_nextn_predict_layers", &Sizes::mtp_layers}});
  // The released models have the epsilon under both keys.
  family.keys.numbers.insert(family.keys.numbers.begin(),
                             {"rms_norm_eps", &Sizes::norm_epsilon, 1e-5});
  family.keys.activation = "mlp_hidden_act";
  family.keys.fixed = {{"mamba_hidden_act", "silu"}};
  family.keys.checked = {{"time_step_limit", is_unlimited}};
  // Without Mamba's kernels, transformers 5.17 clamps each time step at this. Megatron does not.
  family.keys.written = {{"time_step_min", 1e-9}};
  // The released models have this key too, although they rotate nothing.
  family.keys.written.emplace_back("rope_theta", 1e4);
  family.most_mtp_layers = 1;
  // The step of multi-token prediction is two layers in the files, as every pair of blocks is.
  family.naming = {.names = {{"backbone.embeddings.@", "model.embed_tokens.@"},
                             {"backbone.embedding.@", "model.embed_tokens.@"},
                             {"backbone.norm_f.@", "model.norm.@"},
                             {"mtp.layers.1.norm.@", "mtp.layers.0.post_attention_layernorm.@"},
                             {"mtp.layers.1.mixer.*", "mtp.layers.0.mlp.*"},
                             {"mtp.layers.1.final_layernorm.@", "mtp.layers.0.final_layernorm.@"}},
                   .layers = "backbone.layers.",
                   .mtp_layers = kMtpStack,
                   .in_layers = {{"norm.@", "input_layernorm.@"},
                                 {"norm.@", "post_attention_layernorm.@"},
                                 {"mixer.q_proj.@", "self_attn.q_proj.@"},
                                 {"mixer.k_proj.@", "self_attn.k_proj.@"},
                                 {"mixer.v_proj.@", "self_attn.v_proj.@"},
                                 {"mixer.o_proj.@", "self_attn.o_proj.@"},
                                 {"mixer.up_proj.@", "mlp.up_proj.@"},
                                 {"mixer.down_proj.@", "mlp.down_proj.@"},
                                 {"mixer.gate.*", "mlp.gate.*"},
                                 {"mixer.fc*", "mlp.fc*"},
                                 {"mixer.experts.*", "mlp.experts.*"},
                                 {"mixer.shared_experts.*", "mlp.shared_experts.*"},
                                 {"mixer.*", "mamba.*"}}};
  return family;
}

// Google.

ModelFamily gemma() {
  using enum Feature;
  ModelFamily family =
      like_llama("gemma", "GemmaForCausalLM", {kScaledEmbedding, kZeroCentredNorms, kGeluGate});
  set_head_size(family, 256);
  family.keys.refused.emplace_back("use_bidirectional_attention", false);
  return family;
}

ModelFamily gemma_with_post_norms(std::string_view model_type, std::string_view class_name) {
  ModelFamily family = renamed(gemma(), model_type, class_name);
  family.required.set(Feature::kPostNorms);
  family.keys.activation = "hidden_activation";
  family.keys.numbers.push_back({"query_pre_attn_scalar", &Sizes::query_scalar, 256});
  family.naming.in_layers = {{"post_attention_layernorm.@", "post_mixer_layernorm.@"},
                             {"pre_feedforward_layernorm.@", "post_attention_layernorm.@"}};
  return family;
}

ModelFamily gemma2() {
  ModelFamily family = gemma_with_post_norms("gemma2", "Gemma2ForCausalLM");
  add_windows(family, 4096, 2);
  append(family.keys.numbers, {{"attn_logit_softcapping", &Sizes::attention_softcap, 50},
                               {"final_logit_softcapping", &Sizes::logit_softcap, 30}});
  return family;
}

ModelFamily gemma3_text() {
  ModelFamily family = gemma_with_post_norms("gemma3_text", "Gemma3ForCausalLM");
  family.required.set(Feature::kQkNorm);
  add_windows(family, 4096, 6, "sliding_window_pattern");
  family.keys.numbers.push_back({"final_logit_softcapping", &Sizes::logit_softcap});
  family.keys.rope_base = 1e6;
  family.keys.local_rope_base = 1e4;
  return family;
}

// Ai2, Baidu and LG.

ModelFamily olmoe() {
  ModelFamily family = like_llama("olmoe", "OlmoeForCausalLM", {Feature::kWideQkNorm}, 1e-5);
  family.optional.set(Feature::kOwnHeadSize, false);
  add_experts(family, "num_experts", 8, "intermediate_size");
  add_normalized_routing(family, false);
  family.keys.refused.emplace_back("clip_qkv", false);
  return family;
}

ModelFamily ernie4_5_moe() {
  using enum Feature;
  ModelFamily family = like_llama("ernie4_5_moe", "Ernie4_5_MoeForCausalLM",
                                  {kInterleavedRotary, kExperts, kExpertBias}, 1e-5);
  append(family.keys.sizes, {{"moe_num_experts", &Sizes::experts},
                             {"moe_k", &Sizes::experts_per_token, 6},
                             {"moe_intermediate_size", &Sizes::expert_width}});
  add_shared_experts(family, "moe_num_shared_experts");
  family.required.set(kSharedExpert, false);
  family.optional.set(kSharedExpert);
  add_dense_layers(family, {first_dense(1, "moe_layer_start_index"),
                            {"moe_layer_interval", &Sizes::dense_layers, Form::kPeriod, 1}});
  family.keys.rope_base = 5e5;
  family.naming.in_layers = {
      {"mlp.moe_statics.e_score_correction_bias", "mlp.gate.e_score_correction_bias"}};
  family.naming.has_expert_bias_row = true;
  return family;
}

void add_windows_of_exaone(ModelFamily& family) {
  family.required.set(Feature::kQkNorm);
  add_windows(family, 4096, 4, "sliding_window_pattern");
  family.keys.rotates_only_in_windows = true;
}

ModelFamily exaone4() {
  ModelFamily family = like_llama("exaone4", "Exaone4ForCausalLM",
                                  {Feature::kPostNorms, Feature::kNoPreNorms}, 1e-5);
  add_windows_of_exaone(family);
  family.naming.in_layers = {{"post_attention_layernorm.@", "post_mixer_layernorm.@"}};
  return family;
}

ModelFamily exaone_moe() {
  ModelFamily family = with_sigmoid_router("exaone_moe", "ExaoneMoeForCausalLM", 1e-5,
                                           "num_experts", 8, "num_shared_experts");
  add_windows_of_exaone(family);
  add_normalized_routing(family, true);
  add_expert_groups(family, 2.5);
  add_dense_layers(family, {dense_kinds(), first_dense(1)});
  add_mtp_module(family, "num_nextn_predict_layers");
  family.keys.checked = {{"swiglu_limits", [](Value limits) {
                            return std::ranges::none_of(limits.items(), is_truthy);
                          }}};
  family.naming.in_layers = {{"mlp.e_score_correction_bias", "mlp.gate.e_score_correction_bias"}};
  return family;
}

}  // namespace

std::span<const ModelFamily> all_families() {
  static const std::vector<ModelFamily> families{
      llama(),
      mistral(),
      mixtral(),
      gpt2(),
      gpt_oss(),
      qwen2(),
      qwen2_moe(),
      qwen3(),
      qwen3_moe(),
      qwen3_next(),
      qwen3_5_text(),
      qwen3_5_moe_text(),
      with_tower(qwen3_5_text(), "qwen3_5", Tower::kRebuilt),
      with_tower(qwen3_5_moe_text(), "qwen3_5_moe", Tower::kRebuilt),
      qwen2_5_vl(),
      qwen3_vl(),
      qwen3_vl_moe(),
      mimo(),
      deepseek_v2(),
      deepseek_v3(),
      renamed(deepseek_v3(), "kimi_k2", ""),
      glm4_moe(),
      glm4_moe_lite(),
      glm_moe_dsa(),
      minimax_m2(),
      hy_v3(),
      bailing_moe(),
      renamed(bailing_moe(), "bailing_moe_v2", ""),
      renamed(bailing_moe(), "sarvam_moe", ""),
      sarvam_mla(),
      nemotron(),
      nemotron_h(),
      gemma(),
      gemma2(),
      gemma3_text(),
      olmoe(),
      ernie4_5_moe(),
      exaone4(),
      exaone_moe(),
  };
  return families;
}

const ModelFamily* find_family(std::string_view model_type) {
  const auto family = std::ranges::find(all_families(), model_type, &ModelFamily::model_type);
  return family != all_families().end() ? &*family : nullptr;
}

bool has_known_vllm_layout(std::string_view model_type) {
  return is_one_of(model_type, {"llama", "mistral", "qwen2", "qwen3"});
}

}  // namespace reshard
