#include "models/experts.h"

#include "base/text.h"
#include "state/parameters.h"
#include "state/settings.h"

namespace reshard {
namespace {

constexpr std::string_view kGateUp = "experts.gate_up_proj";  // [experts, 2 × width, hidden]
constexpr std::string_view kDown = "experts.down_proj";       // [experts, hidden, width]

/// How save_pretrained names the experts of some types of model.
struct ExpertFiles {
  std::string_view model_types;
  ExpertNames names = ExpertNames::kQwen;
  /// The router's module in the live model. The files call it `gate`.
  std::string_view live_router = ".mlp.gate.";
};

const ExpertFiles* expert_files_of(std::string_view model_type) {
  static constexpr auto kRows = std::to_array<ExpertFiles>(
      {{"mixtral minimax minimax_m2", ExpertNames::kMixtral},
       {"phimoe", ExpertNames::kMixtral, ".mlp.router."},
       {"qwen2_moe qwen3_moe qwen3_next deepseek_v2 deepseek_v3 deepseek_v32 dots1 glm4_moe "
        "glm4_moe_lite glm_moe_dsa hunyuan_v1_moe longcat_flash olmoe flex_olmo afmoe cohere2_moe "
        "solar_open"}});
  for (const ExpertFiles& row : kRows) {
    if (std::ranges::count(split(row.model_types, ' '), model_type) > 0) return &row;
  }
  return nullptr;
}

/// Gives the names of the gate, up and down projections.
std::array<std::string_view, 3> leaves_of(ExpertNames names) {
  if (names == ExpertNames::kMixtral) return {"w1", "w3", "w2"};
  return {"gate_proj", "up_proj", "down_proj"};
}

std::optional<std::string> block_of(const NamedTensor& weight, std::string_view suffix) {
  if (!ends_in_component(weight.name, suffix) || weight.tensor.rank() != 3) return std::nullopt;
  return weight.name.substr(0, weight.name.size() - suffix.size());
}

void add_experts(std::vector<Parameter>& parameters, const std::string& block,
                 const Parameter& gate_up, const Parameter& down, ExpertNames names) {
  const Dims& shape = shape_of(down);
  const int64_t width = shape[2];
  if (shape_of(gate_up) != Dims{shape[0], 2 * width, shape[1]}) {
    throw Malformed("'{}{}' has the shape {}, which does not go with the {} of '{}'", block,
                    kGateUp, to_string(shape_of(gate_up)), to_string(shape), kDown);
  }
  const auto leaves = leaves_of(names);
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    const auto add = [&](size_t leaf, const Parameter& stack, int64_t first_row, int64_t rows) {
      parameters.push_back(transformed(stack, [&](const Tensor& tensor) {
        const int64_t columns = tensor.shape()[2];
        return tensor.slice({{expert, first_row, 0}, {1, rows, columns}}).reshape({rows, columns});
      }));
      parameters.back().name = formatted("{}experts.{}.{}.weight", block, expert, leaves[leaf]);
    };
    add(0, gate_up, 0, width);
    add(1, gate_up, width, width);
    add(2, down, 0, shape[1]);
  }
}

Parameter concatenated(std::span<const Parameter> parts, size_t axis) {
  return combined(
      parts, [&](std::span<const Tensor> tensors) { return Tensor::concatenate(tensors, axis); });
}

/// Takes a block's experts out of `left`, and gives its two stacks.
std::array<Parameter, 2> stacks_of(const std::string& block, std::map<std::string, Parameter>& left,
                                   ExpertNames names) {
  const auto leaves = leaves_of(names);
  const auto name_of = [&](size_t expert, size_t leaf) {
    return formatted("{}experts.{}.{}.weight", block, expert, leaves[leaf]);
  };
  const auto take = [&](size_t expert, size_t leaf) {
    const auto found = left.extract(name_of(expert, leaf));
    if (!found || shape_of(found.mapped()).size() != 2)
      throw Malformed("expected a matrix called '{}'", name_of(expert, leaf));
    return transformed(found.mapped(), [](const Tensor& matrix) {
      return matrix.reshape({1, matrix.shape()[0], matrix.shape()[1]});
    });
  };
  std::vector<Parameter> gate_ups;
  std::vector<Parameter> downs;
  for (size_t expert = 0; left.contains(name_of(expert, 0)); ++expert) {
    gate_ups.push_back(concatenated(std::array{take(expert, 0), take(expert, 1)}, 1));
    downs.push_back(take(expert, 2));
  }
  std::array stacks{concatenated(gate_ups, 0), concatenated(downs, 0)};
  stacks[0].name = block + std::string(kGateUp);
  stacks[1].name = block + std::string(kDown);
  return stacks;
}

}  // namespace

std::optional<ExpertNames> expert_names_for(std::string_view model_type) {
  const ExpertFiles* files = expert_files_of(model_type);
  return files != nullptr ? std::optional(files->names) : std::nullopt;
}

std::optional<ExpertNames> expert_names_in(std::span<const NamedTensor> weights) {
  for (const NamedTensor& weight : weights) {
    if (weight.name.ends_with(".block_sparse_moe.experts.0.w1.weight"))
      return ExpertNames::kMixtral;
    if (weight.name.ends_with(".experts.0.gate_proj.weight")) return ExpertNames::kQwen;
  }
  return std::nullopt;
}

bool has_stacked_experts(std::span<const NamedTensor> weights) {
  return std::ranges::any_of(
      weights, [](const NamedTensor& weight) { return block_of(weight, kGateUp).has_value(); });
}

std::optional<std::vector<Parameter>> with_stacked_experts(const Checkpoint& checkpoint) {
  const std::vector<NamedTensor> weights = checkpoint.weights();
  const std::optional<ExpertNames> names = expert_names_in(weights);
  const auto path = checkpoint.side_file("config.json");
  // A training checkpoint already has the names that its job runs.
  const FormatInfo& format = checkpoint.origin.format;
  if (!names || !path ||
      (format.framework != Framework::kTransformers && format.framework != Framework::kMegatron))
    return std::nullopt;
  const Settings config = Settings::from_json(*path);
  const ExpertFiles* files = expert_files_of(config.text("model_type"));
  // Quantized experts have scales of their own, which this does not stack.
  if (files == nullptr || files->names != names || config.has("quantization_config"))
    return std::nullopt;

  std::map<std::string, Parameter> left;
  for (const Parameter& parameter : checkpoint.parameters) left.emplace(parameter.name, parameter);
  const std::string first_expert = formatted("experts.0.{}.weight", leaves_of(*names)[0]);
  std::vector<Parameter> stacked;
  for (const NamedTensor& weight : weights) {
    if (!ends_in_component(weight.name, first_expert)) continue;
    const std::string block = weight.name.substr(0, weight.name.size() - first_expert.size());
    const auto stacks =
        reading(checkpoint.origin.path, [&] { return stacks_of(block, left, *names); });
    stacked.insert(stacked.end(), stacks.begin(), stacks.end());
  }
  std::vector<Parameter> result;
  std::ranges::copy_if(checkpoint.parameters, std::back_inserter(result),
                       [&](const Parameter& one) { return left.contains(one.name); });
  append(result, std::move(stacked));
  for (Parameter& weight : result) {
    weight.name = replaced(weight.name, ".block_sparse_moe.", ".mlp.");
    weight.name = replaced(weight.name, ".mlp.gate.", files->live_router);
  }
  return result;
}

bool split_experts(std::vector<Parameter>& parameters, ExpertNames names) {
  const auto block_with = [](const Parameter& one, std::string_view suffix) {
    return one.weight ? block_of({one.name, *one.weight}, suffix) : std::nullopt;
  };
  std::set<std::string> gated;
  std::map<std::string, Parameter> downs;
  for (const Parameter& parameter : parameters) {
    if (const auto block = block_with(parameter, kGateUp)) gated.insert(*block);
    if (const auto block = block_with(parameter, kDown)) downs.emplace(*block, parameter);
  }
  if (gated.empty()) return false;

  for (Parameter& parameter : std::exchange(parameters, {})) {
    if (const auto block = block_with(parameter, kGateUp); block && downs.contains(*block)) {
      add_experts(parameters, *block, parameter, downs.at(*block), names);
    } else if (!gated.contains(block_with(parameter, kDown).value_or("none"))) {
      parameters.push_back(std::move(parameter));
    }
  }
  for (Parameter& parameter : parameters) {
    if (names != ExpertNames::kMixtral) break;
    parameter.name = replaced(replaced(parameter.name, ".mlp.router.", ".mlp.gate."), ".mlp.",
                              ".block_sparse_moe.");
  }
  return true;
}

bool split_experts(std::vector<NamedTensor>& weights, ExpertNames names) {
  Checkpoint model;
  for (const auto& [name, tensor] : weights)
    model.parameters.push_back({.name = name, .weight = tensor});
  const bool has_split = split_experts(model.parameters, names);
  weights = model.weights();
  return has_split;
}

}  // namespace reshard
