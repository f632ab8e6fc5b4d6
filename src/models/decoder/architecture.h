// What the tensors of a decoder-only language model do not tell about it, in no framework's terms.
//
// Translations meet at the names that transformers gives a Llama or a Qwen3-MoE, with every
// projection apart. GPT-2 adds model.embed_positions, and has no gate_proj.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Settings that a source does not record are unset.
struct Architecture {
  /// Learned positions, LayerNorm and GELU, as opposed to rotary positions, RMSNorm and SwiGLU.
  bool is_gpt2 = false;
  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t heads = 0;
  int64_t query_groups = 0;
  int64_t head_size = 0;
  /// Counts only where every layer has experts, so that no tensor shows it.
  std::optional<int64_t> mlp_width;
  /// Without padding.
  std::optional<int64_t> vocabulary;
  std::optional<int64_t> max_positions;
  std::optional<double> norm_epsilon;
  std::optional<double> rope_base;
  /// The factor of Llama 3's scaling, which is 1 for none.
  std::optional<double> rope_scaling;
  /// Another factor that the run was given, and that its release does not pass on to the model.
  std::optional<double> ignored_rope_scaling;
  /// How many tokens attention sees; zero for all.
  std::optional<int64_t> window;
  std::optional<bool> has_tanh_gelu;
  std::optional<int64_t> experts_per_token;
  /// Whether the weights of a token's experts add up to 1.
  std::optional<bool> normalizes_routing;
  bool is_tied = false;
  /// Settings that change what the weights mean and have no place above, in the source's words.
  std::vector<std::string> obstacles;
  /// For messages.
  std::string source;
};

/// A line for each setting that both record, and in which they differ.
std::vector<std::string> differences(const Architecture& left, const Architecture& right);

/// What the tensors do tell.
struct Anatomy {
  int64_t vocabulary_rows = 0;
  /// Zero if no layer has such an MLP.
  int64_t mlp_width = 0;
  int64_t expert_width = 0;
  int64_t experts = 0;
  /// The layers without experts, in a model that has some.
  Dims dense_layers;
  bool has_qkv_bias = false;
  /// On every linear layer.
  bool has_bias = false;
  bool has_qk_norm = false;
  DType dtype = DType::kFloat32;
};

/// Throws one error that lists each tensor that is missing, unknown or of the wrong shape.
Anatomy examine(std::span<const Parameter> parameters, const Architecture& architecture);

inline constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

}  // namespace reshard
