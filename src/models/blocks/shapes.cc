#include "base/text.h"
#include "models/blocks/blocks.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr size_t kMostProblems = 1000;

/// A model has a feature if any of its layers has this tensor.
constexpr auto kTelltales = std::to_array<std::pair<Feature, std::string_view>>({
    {Feature::kLinearBias, "self_attn.o_proj.bias"},
    {Feature::kQkvBias, "self_attn.q_proj.bias"},
    {Feature::kQkNorm, "self_attn.q_norm.weight"},
    {Feature::kSinks, "self_attn.sinks"},
    {Feature::kQueryRank, "self_attn.q_a_proj.weight"},
    {Feature::kIndexer, "self_attn.indexer.wk.weight"},
    {Feature::kPostNorms, "post_mixer_layernorm.weight"},
    {Feature::kDeltaNet, "linear_attn.out_proj.weight"},
    {Feature::kMamba, "mamba.out_proj.weight"},
    {Feature::kExperts, "mlp.gate.weight"},
    {Feature::kExpertBias, "mlp.gate.e_score_correction_bias"},
    {Feature::kLatentExperts, "mlp.fc1_latent_proj.weight"},
    {Feature::kSharedExpert, "mlp.shared_experts.down_proj.weight"},
    {Feature::kSharedExpertGate, "mlp.shared_expert_gate.weight"},
});

/// The tensors decide these sizes, whatever the settings say.
constexpr std::array kSizesInTensors{
    &Architecture::mlp_width,           &Architecture::experts,
    &Architecture::expert_width,        &Architecture::expert_latent_size,
    &Architecture::shared_expert_width, &Architecture::mtp_layers};

/// Crosses off each tensor that the blocks imply, so that only unknown ones are left at the end.
class ShapeCheck {
 public:
  ShapeCheck(std::span<const Parameter> parameters, Architecture& model) : model_(model) {
    for (const Parameter& parameter : parameters) {
      const Dims& shape = shape_of(parameter);
      if (!unchecked_.emplace(parameter.name, shape).second)
        problems_.push_back(formatted("'{}' is there twice", parameter.name));
      if (const auto own = in_stack(kLayerStack, parameter.name))
        in_layers_.emplace(own->rest, shape);
      if (const auto own = in_stack(kMtpStack, parameter.name)) {
        in_layers_.emplace(own->rest, shape);
        model_.mtp_layers = std::max(model_.mtp_layers, own->layer + 1);
      }
    }
  }

  std::vector<std::string> run() && {
    detect_features();
    for (const Place place : {Place::kBeforeLayers, Place::kAfterLayers, Place::kHead})
      check_blocks(place, model_.features, "");
    // A value head may have a bias, whatever the other layers have.
    if (unchecked_.contains("score.bias")) expect("score.bias", {&Architecture::labels});
    for (int64_t layer = 0; layer < model_.layers && has_room(); ++layer) {
      const std::string kinds = check_layer(formatted("{}{}.", kLayerStack, layer), is_hybrid());
      if (kinds.ends_with('-')) model_.dense_layers.push_back(layer);
      if (kinds.starts_with('G')) model_.delta_layers.push_back(layer);
      model_.pattern += kinds;
    }
    for (int64_t layer = 0; layer < model_.mtp_layers && has_room(); ++layer) {
      const std::string prefix = formatted("{}{}.", kMtpStack, layer);
      check_blocks(Place::kBeforeMtpLayer, model_.features, prefix);
      model_.mtp_pattern = check_layer(prefix, /*has_one_block=*/false);
      check_blocks(Place::kAfterMtpLayer, model_.features, prefix);
    }
    if (model_.experts == 0) model_.dense_layers.clear();
    model_.features.set(Feature::kDenseLayers, !model_.dense_layers.empty());
    for (const auto& [name, shape] : unchecked_)
      problems_.push_back(formatted("'{}' has no counterpart", name));
    return std::move(problems_);
  }

 private:
  bool has_room() const { return problems_.size() <= kMostProblems; }
  bool is_hybrid() const { return model_.has(Feature::kHybrid); }

  void detect_features() {
    using enum Feature;
    Features& features = model_.features;
    for (const auto& [feature, name] : kTelltales) features.set(feature, in_layers_.contains(name));
    if (features.has(kLinearBias)) features.set(kQkvBias, false);
    const bool is_wide =
        features.has(kQkNorm) && model_.heads > 1 &&
        in_layers_.at("self_attn.q_norm.weight") == Dims{model_.heads * model_.head_size};
    features.set(kWideQkNorm, is_wide);
    if (is_wide) features.set(kQkNorm, false);
    features.set(kNoPreNorms,
                 features.has(kPostNorms) && !in_layers_.contains("input_layernorm.weight"));
    features.set(kMultiTokenPrediction, model_.mtp_layers > 0);
    features.set(kValueHead, unchecked_.contains("score.weight"));
    features.set(kGroupedQueries, model_.query_groups != model_.heads);
    features.set(kOwnHeadSize, model_.heads * model_.head_size != model_.hidden_size);
  }

  /// Gives the letters of the layer's blocks, as `Architecture::pattern` has them.
  std::string check_layer(const std::string& prefix, bool has_one_block) {
    using enum Feature;
    const auto has = [&](std::string_view start) {
      const auto next = unchecked_.lower_bound(prefix + std::string(start));
      return next != unchecked_.end() && next->first.starts_with(prefix + std::string(start));
    };
    const bool has_mlp = !has_one_block || has("mlp.");
    const bool has_mixer = !has_one_block || !has_mlp;
    Features own = model_.features;
    own.set(kDeltaNet, has_mixer && has("linear_attn."));
    own.set(kMamba, has_mixer && has("mamba."));
    own.set(kAttention, has_mixer && !own.has_any({kDeltaNet, kMamba}));
    own.set(kExperts, has_mlp && (has("mlp.gate.") || has("mlp.experts.")));
    own.set(kDenseMlp, has_mlp && !own.has(kExperts));
    own.set(kMixerNorm, has_mixer && !own.has(kNoPreNorms));
    own.set(kMlpNorm, has_mlp && !own.has(kNoPreNorms));
    check_blocks(Place::kEachLayer, own, prefix);
    for (int64_t expert = 0; own.has(kExperts) && expert < model_.experts && has_room(); ++expert)
      check_blocks(Place::kEachExpert, own, prefix, expert);

    std::string kinds;
    for (const auto& [feature, letter] : {std::pair(kDeltaNet, 'G'),
                                          {kMamba, 'M'},
                                          {kAttention, '*'},
                                          {kExperts, 'E'},
                                          {kDenseMlp, '-'}}) {
      if (own.has(feature)) kinds += letter;
    }
    return kinds;
  }

  void check_blocks(Place place, Features features, const std::string& prefix, int64_t expert = 0) {
    // A hybrid's last norm differs from the usual one only in Megatron's name for it.
    features.set(Feature::kHybrid, false);
    features.set(Feature::kSplitLayers, false);
    for (const Block& block : all_blocks()) {
      if (block.place != place || !block.is_in(features)) continue;
      for (const Module& module : block.modules) {
        for (const Projection& projection : module.projections_with(features)) {
          const std::string name =
              prefix + replaced(block.common_name(projection.name), "#", std::to_string(expert));
          std::vector axes{projection.rows};
          append(axes, module.columns);
          expect(replaced(name, "@", "weight"), axes);
          if (features.has_any(module.bias)) expect(replaced(name, "@", "bias"), {projection.rows});
        }
      }
    }
  }

  /// A size that is not known yet is taken from the first tensor that has it.
  void expect(const std::string& name, const std::vector<Length>& axes) {
    const auto found = unchecked_.extract(name);
    if (!found) {
      if (name != kHeadName || !model_.is_tied)
        problems_.push_back(formatted("'{}' is missing", name));
      return;
    }
    const Dims& shape = found.mapped();
    Dims expected;
    for (const Length& axis : axes) {
      if (axis.size != nullptr && model_.*axis.size == 0 && expected.size() < shape.size())
        model_.*axis.size = shape[expected.size()];
      expected.push_back(axis.in(model_));
    }
    if (shape == expected) return;
    problems_.push_back(
        formatted("'{}' has the shape {}, not {}", name, to_string(shape), to_string(expected)));
  }

  Architecture& model_;
  std::map<std::string, Dims> unchecked_;
  /// The shape of each tensor that any layer has, by its name within the layer.
  std::map<std::string_view, Dims> in_layers_;
  std::vector<std::string> problems_;
};

}  // namespace

void check_shapes(std::span<const Parameter> parameters, Architecture& model) {
  const int64_t recorded_width = model.mlp_width;
  for (const Size size : kSizesInTensors) model.*size = 0;
  model.dense_layers = model.delta_layers = {};
  model.pattern = model.mtp_pattern = "";
  const std::vector<std::string> problems = ShapeCheck(parameters, model).run();
  // If every layer has experts, no tensor shows the width of a dense MLP.
  if (model.mlp_width == 0)
    model.mlp_width = recorded_width > 0 ? recorded_width : model.expert_width;
  if (!model.has(Feature::kExperts)) model.experts_per_token = 0;
  if (!model.has(Feature::kQueryRank)) model.query_rank = 0;
  if (problems.empty()) return;
  throw unsupported("the weights are not those of the model that {} describes:", model.source)
      .with_details(problems)
      .with_hint(message("{} leaves a tensor out, by the name that `inspect` lists it under",
                         option::kExclude));
}

}  // namespace reshard
