#include "models/decoder/architecture.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "state/parameters.h"

namespace reshard {
namespace {

/// Ticks off the tensors that the architecture implies.
class Examination {
 public:
  Examination(std::span<const Parameter> parameters, const Architecture& architecture)
      : model_(architecture) {
    std::vector<NamedTensor> weights;
    for (const Parameter& parameter : parameters) {
      if (!left_.emplace(parameter.name, shape_of(parameter)).second)
        problems_.push_back(formatted("'{}' is there twice", parameter.name));
      if (parameter.weight) weights.push_back({parameter.name, *parameter.weight});
    }
    found_.dtype = main_dtype(weights).value_or(DType::kFloat32);
  }

  Anatomy run() && {
    found_.vocabulary_rows = length_of(kEmbeddingName, 0);
    found_.has_qkv_bias = left_.contains("model.layers.0.self_attn.q_proj.bias");
    found_.has_bias = left_.contains("model.layers.0.self_attn.o_proj.bias");
    found_.has_qk_norm = left_.contains("model.layers.0.self_attn.q_norm.weight");
    expect(kEmbeddingName, {found_.vocabulary_rows, model_.hidden_size});
    if (!model_.is_tied || left_.contains(kHeadName))
      expect(kHeadName, {found_.vocabulary_rows, model_.hidden_size});
    if (model_.is_gpt2) {
      const std::string name = "model.embed_positions.weight";
      expect(name, {model_.max_positions.value_or(length_of(name, 0)), model_.hidden_size});
    }
    norm("model.norm", model_.hidden_size);
    for (int64_t layer = 0; layer < model_.layers && !has_seen_enough(); ++layer)
      check_layer(layer);
    if (found_.experts == 0) found_.dense_layers.clear();

    for (const auto& [name, shape] : left_)
      problems_.push_back(formatted("'{}' has no counterpart", name));
    if (problems_.empty()) return std::move(found_);
    throw unsupported("the weights are not those of the model that {} describes:", model_.source)
        .with_details(problems_)
        .with_hint(message("{} leaves a tensor out, by the name that `inspect` lists it under",
                           option::kExclude));
  }

 private:
  bool has_seen_enough() const { return problems_.size() > 1000; }

  void check_layer(int64_t layer) {
    const std::string at = formatted("model.layers.{}.", layer);
    const int64_t queries = model_.heads * model_.head_size;
    const int64_t keys = model_.query_groups * model_.head_size;
    const bool has_qkv_bias = found_.has_qkv_bias || found_.has_bias;
    norm(at + "input_layernorm", model_.hidden_size);
    norm(at + "post_attention_layernorm", model_.hidden_size);
    linear(at + "self_attn.q_proj", {queries, model_.hidden_size}, has_qkv_bias);
    linear(at + "self_attn.k_proj", {keys, model_.hidden_size}, has_qkv_bias);
    linear(at + "self_attn.v_proj", {keys, model_.hidden_size}, has_qkv_bias);
    linear(at + "self_attn.o_proj", {model_.hidden_size, queries}, found_.has_bias);
    if (found_.has_qk_norm) {
      norm(at + "self_attn.q_norm", model_.head_size);
      norm(at + "self_attn.k_norm", model_.head_size);
    }

    const std::string router = at + "mlp.gate.weight";
    if (!left_.contains(router)) {
      found_.dense_layers.push_back(layer);
      mlp(at + "mlp.", found_.mlp_width);
      return;
    }
    if (found_.experts == 0) found_.experts = length_of(router, 0);
    expect(router, {found_.experts, model_.hidden_size});
    for (int64_t expert = 0; expert < found_.experts && !has_seen_enough(); ++expert)
      mlp(formatted("{}mlp.experts.{}.", at, expert), found_.expert_width);
  }

  void mlp(const std::string& at, int64_t& width) {
    if (width == 0) width = length_of(at + "down_proj.weight", 1);
    if (!model_.is_gpt2) linear(at + "gate_proj", {width, model_.hidden_size}, found_.has_bias);
    linear(at + "up_proj", {width, model_.hidden_size}, found_.has_bias);
    linear(at + "down_proj", {model_.hidden_size, width}, found_.has_bias);
  }

  void linear(const std::string& module, const Dims& shape, bool has_bias) {
    expect(module + ".weight", shape);
    if (has_bias) expect(module + ".bias", {shape[0]});
  }

  void norm(const std::string& module, int64_t size) { linear(module, {size}, model_.is_gpt2); }

  void expect(const std::string& name, const Dims& shape) {
    const auto own = left_.extract(name);
    if (!own) {
      problems_.push_back(formatted("'{}' is missing", name));
    } else if (own.mapped() != shape) {
      problems_.push_back(formatted("'{}' has the shape {}, not {}", name, to_string(own.mapped()),
                                    to_string(shape)));
    }
  }

  int64_t length_of(const std::string& name, size_t axis) const {
    const auto own = left_.find(name);
    return own != left_.end() && axis < own->second.size() ? own->second[axis] : 0;
  }

  const Architecture& model_;
  std::map<std::string, Dims> left_;
  Anatomy found_;
  std::vector<std::string> problems_;
};

}  // namespace

std::vector<std::string> differences(const Architecture& left, const Architecture& right) {
  std::vector<std::string> lines;
  const auto compare = [&](std::string_view what, auto member) {
    const std::optional own(left.*member);
    const std::optional other(right.*member);
    if (own && other && *own != *other) {
      lines.push_back(
          formatted("{}: {} in {}, but {} in {}", what, *own, left.source, *other, right.source));
    }
  };
  compare("learned positions", &Architecture::is_gpt2);
  compare("layers", &Architecture::layers);
  compare("hidden size", &Architecture::hidden_size);
  compare("attention heads", &Architecture::heads);
  compare("key and value heads", &Architecture::query_groups);
  compare("head size", &Architecture::head_size);
  compare("norm epsilon", &Architecture::norm_epsilon);
  compare("rotary base (rope_theta)", &Architecture::rope_base);
  compare("rope_scaling factor", &Architecture::rope_scaling);
  if (!left.is_gpt2 && !left.rope_scaling && right.rope_scaling == 1)
    lines.push_back(formatted("use_scaled_rope is set in {}, but {} has no rope_scaling",
                              left.source, right.source));
  compare("attention window (window_size)", &Architecture::window);
  compare("experts for each token", &Architecture::experts_per_token);
  compare("normalized routing (norm_topk_prob)", &Architecture::normalizes_routing);
  return lines;
}

Anatomy examine(std::span<const Parameter> parameters, const Architecture& architecture) {
  return Examination(parameters, architecture).run();
}

}  // namespace reshard
