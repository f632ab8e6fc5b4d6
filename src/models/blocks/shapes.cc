
#include "base/text.h"
#include "models/blocks/blocks.h"
#include "state/parameters.h"

namespace reshard {
namespace {

constexpr size_t kMostProblems = 1000;

/// Crosses off each tensor that the blocks imply, so that only unknown ones are left at the end.
class ShapeCheck {
 public:
  ShapeCheck(std::span<const Parameter> parameters, Architecture& model) : model_(model) {
    for (const Parameter& parameter : parameters) {
      if (!unchecked_.emplace(parameter.name, shape_of(parameter)).second)
        problems_.push_back(formatted("'{}' is there twice", parameter.name));
    }
  }

  std::vector<std::string> run() && {
    detect_attention_features();
    check_blocks(Place::kBeforeLayers, model_.features, {});
    check_blocks(Place::kAfterLayers, model_.features, {});
    for (int64_t layer = 0; layer < model_.layers && problems_.size() <= kMostProblems; ++layer)
      check_layer(layer);
    if (model_.experts == 0) model_.dense_layers.clear();
    model_.features.set(Feature::kExperts, model_.experts > 0);
    model_.features.set(Feature::kDenseLayers, !model_.dense_layers.empty());
    for (const auto& [name, shape] : unchecked_)
      problems_.push_back(formatted("'{}' has no counterpart", name));
    return std::move(problems_);
  }

 private:
  /// The first layer speaks for all of them.
  void detect_attention_features() {
    const auto has = [&](const std::string& name) {
      return unchecked_.contains("model.layers.0.self_attn." + name);
    };
    Features& features = model_.features;
    features.set(Feature::kLinearBias, has("o_proj.bias"));
    features.set(Feature::kQkvBias, has("q_proj.bias") && !has("o_proj.bias"));
    features.set(Feature::kQkNorm, has("q_norm.weight"));
    features.set(Feature::kGroupedQueries, model_.query_groups != model_.heads);
    features.set(Feature::kOwnHeadSize, model_.heads * model_.head_size != model_.hidden_size);
  }

  void check_layer(int64_t layer) {
    const bool has_experts =
        unchecked_.contains(formatted("model.layers.{}.mlp.gate.weight", layer));
    if (!has_experts) model_.dense_layers.push_back(layer);
    Features features = model_.features;
    features.set(Feature::kExperts, has_experts);
    check_blocks(Place::kEachLayer, features, {layer});
    for (int64_t expert = 0;
         has_experts && expert < model_.experts && problems_.size() <= kMostProblems; ++expert)
      check_blocks(Place::kEachExpert, features, {layer, expert});
  }

  void check_blocks(Place place, Features features, const Dims& numbers) {
    for (const Block& block : all_blocks()) {
      if (block.place != place || !features.has_all(block.needs) || features.has_any(block.unless))
        continue;
      for (const Module& module : block.modules) {
        for (const Projection& projection : module.projections_with(features)) {
          std::string name = block.common_name(projection.name);
          for (const int64_t number : numbers) name = replaced(name, "#", std::to_string(number));
          expect(name + ".weight", projection.rows, module.columns);
          if (features.has_any(module.bias)) expect(name + ".bias", projection.rows, {});
        }
      }
    }
  }

  /// A size that is not known yet is taken from the first tensor that has it.
  void expect(const std::string& name, Length rows, Length columns) {
    const auto found = unchecked_.extract(name);
    if (!found) {
      if (name != kHeadName || !model_.is_tied)
        problems_.push_back(formatted("'{}' is missing", name));
      return;
    }
    const Dims& shape = found.mapped();
    Dims expected;
    for (const auto [count, unit] : {rows, columns}) {
      if (count == nullptr) continue;
      if (model_.*count == 0 && expected.size() < shape.size())
        model_.*count = shape[expected.size()];
      expected.push_back(model_.*count * (unit != nullptr ? model_.*unit : 1));
    }
    if (shape == expected) return;
    problems_.push_back(
        formatted("'{}' has the shape {}, not {}", name, to_string(shape), to_string(expected)));
  }

  Architecture& model_;
  std::map<std::string, Dims> unchecked_;
  std::vector<std::string> problems_;
};

}  // namespace

void check_shapes(std::span<const Parameter> parameters, Architecture& model) {
  // The tensors decide these sizes, whatever the settings say.
  const int64_t recorded_width = std::exchange(model.mlp_width, 0);
  model.experts = model.expert_width = 0;
  const std::vector<std::string> problems = ShapeCheck(parameters, model).run();
  // If every layer has experts, no tensor shows the width of a dense MLP.
  if (model.mlp_width == 0)
    model.mlp_width = recorded_width > 0 ? recorded_width : model.expert_width;
  if (problems.empty()) return;
  throw unsupported("the weights are not those of the model that {} describes:", model.source)
      .with_details(problems)
      .with_hint(message("{} leaves a tensor out, by the name that `inspect` lists it under",
                         option::kExclude));
}

}  // namespace reshard
