#include "models/experts.h"

#include <algorithm>
#include <array>
#include <map>

#include "containers/json.h"
#include "core/text.h"

namespace reshard {
namespace {

constexpr std::string_view kGateUp = "experts.gate_up_proj";  // [experts, 2 × width, hidden]
constexpr std::string_view kDown = "experts.down_proj";       // [experts, hidden, width]

/// The gate, up and down projections.
std::array<std::string_view, 3> leaves_of(ExpertNames names) {
  if (names == ExpertNames::kMixtral) return {"w1", "w3", "w2"};
  return {"gate_proj", "up_proj", "down_proj"};
}

void replace(std::string& name, std::string_view part, std::string_view by) {
  if (const size_t at = name.find(part); at != std::string::npos) name.replace(at, part.size(), by);
}

std::optional<std::string> block_of(const NamedTensor& weight, std::string_view suffix) {
  if (!ends_in_component(weight.name, suffix) || weight.tensor.rank() != 3) return std::nullopt;
  return weight.name.substr(0, weight.name.size() - suffix.size());
}

void add_experts(std::vector<NamedTensor>& weights, const std::string& block, const Tensor& gate_up,
                 const Tensor& down, ExpertNames names) {
  const int64_t width = down.shape()[2];
  if (gate_up.shape() != Dims{down.shape()[0], 2 * width, down.shape()[1]}) {
    throw Malformed("'{}{}' has the shape {}, which does not go with the {} of '{}'", block,
                    kGateUp, to_string(gate_up.shape()), to_string(down.shape()), kDown);
  }
  const std::array stacks{gate_up.narrow(1, 0, width), gate_up.narrow(1, width, width), down};
  const auto leaves = leaves_of(names);
  for (int64_t expert = 0; expert < down.shape()[0]; ++expert) {
    for (size_t i = 0; i < stacks.size(); ++i) {
      const Dims& shape = stacks[i].shape();
      weights.push_back({formatted("{}experts.{}.{}.weight", block, expert, leaves[i]),
                         stacks[i].narrow(0, expert, 1).reshape({shape[1], shape[2]})});
    }
  }
}

/// Takes a block's experts out of `left`, and gives its two stacks.
std::array<NamedTensor, 2> stacks_of(const std::string& block, std::map<std::string, Tensor>& left,
                                     ExpertNames names) {
  const auto leaves = leaves_of(names);
  const auto name_of = [&](size_t expert, size_t leaf) {
    return formatted("{}experts.{}.{}.weight", block, expert, leaves[leaf]);
  };
  const auto take = [&](size_t expert, size_t leaf) {
    const auto found = left.extract(name_of(expert, leaf));
    if (!found || found.mapped().rank() != 2)
      throw Malformed("expected a matrix called '{}'", name_of(expert, leaf));
    return found.mapped().reshape({1, found.mapped().shape()[0], found.mapped().shape()[1]});
  };
  std::vector<Tensor> gate_ups;
  std::vector<Tensor> downs;
  for (size_t expert = 0; left.contains(name_of(expert, 0)); ++expert) {
    gate_ups.push_back(Tensor::concatenate(std::array{take(expert, 0), take(expert, 1)}, 1));
    downs.push_back(take(expert, 2));
  }
  return {{{block + std::string(kGateUp), Tensor::concatenate(gate_ups, 0)},
           {block + std::string(kDown), Tensor::concatenate(downs, 0)}}};
}

}  // namespace

std::optional<ExpertNames> expert_names_for(std::string_view model_type) {
  if (is_one_of(model_type, {"mixtral", "minimax", "minimax_m2", "phimoe"}))
    return ExpertNames::kMixtral;
  if (is_one_of(model_type, {"qwen2_moe", "qwen3_moe", "qwen3_next", "deepseek_v2", "deepseek_v3",
                             "deepseek_v32", "dots1", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa",
                             "hunyuan_v1_moe", "longcat_flash", "olmoe", "flex_olmo", "afmoe",
                             "cohere2_moe", "solar_open"})) {
    return ExpertNames::kQwen;
  }
  return std::nullopt;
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

std::optional<std::vector<NamedTensor>> with_stacked_experts(const Checkpoint& checkpoint) {
  const std::vector<NamedTensor> weights = checkpoint.weights();
  const std::optional<ExpertNames> names = expert_names_in(weights);
  const auto path = checkpoint.side_file("config.json");
  if (!names || !path || checkpoint.origin.format != "hf") return std::nullopt;
  const Document config = read_json(*path);
  const Value type = config.root.get("model_type");
  // Quantized experts have scales of their own, which this does not stack.
  if (!type.is(Value::Kind::kString) || expert_names_for(type.text()) != names ||
      !config.root.get("quantization_config").is_none()) {
    return std::nullopt;
  }

  std::map<std::string, Tensor> left;
  for (const auto& [name, tensor] : weights) left.emplace(name, tensor);
  const std::string first_expert = formatted("experts.0.{}.weight", leaves_of(*names)[0]);
  std::vector<NamedTensor> stacked;
  for (const NamedTensor& weight : weights) {
    if (!ends_in_component(weight.name, first_expert)) continue;
    const std::string block = weight.name.substr(0, weight.name.size() - first_expert.size());
    const auto stacks =
        reading(checkpoint.origin.path.string(), [&] { return stacks_of(block, left, *names); });
    stacked.insert(stacked.end(), stacks.begin(), stacks.end());
  }
  std::vector<NamedTensor> result;
  std::ranges::copy_if(weights, std::back_inserter(result),
                       [&](const NamedTensor& weight) { return left.contains(weight.name); });
  std::ranges::move(stacked, std::back_inserter(result));
  for (NamedTensor& weight : result) {
    replace(weight.name, ".block_sparse_moe.", ".mlp.");
    if (type.is_string("phimoe")) replace(weight.name, ".mlp.gate.", ".mlp.router.");
  }
  return result;
}

bool split_experts(std::vector<NamedTensor>& weights, ExpertNames names) {
  std::map<std::string, Tensor> gate_ups;
  std::map<std::string, Tensor> downs;
  for (const NamedTensor& weight : weights) {
    if (const auto block = block_of(weight, kGateUp)) gate_ups.emplace(*block, weight.tensor);
    if (const auto block = block_of(weight, kDown)) downs.emplace(*block, weight.tensor);
  }
  if (gate_ups.empty()) return false;

  std::vector<NamedTensor> result;
  for (NamedTensor& weight : weights) {
    if (const auto block = block_of(weight, kGateUp); block && downs.contains(*block)) {
      add_experts(result, *block, weight.tensor, downs.at(*block), names);
    } else if (!gate_ups.contains(block_of(weight, kDown).value_or("none"))) {
      result.push_back(std::move(weight));
    }
  }
  for (NamedTensor& weight : result) {
    if (names != ExpertNames::kMixtral) break;
    replace(weight.name, ".mlp.router.", ".mlp.gate.");
    replace(weight.name, ".mlp.", ".block_sparse_moe.");
  }
  weights = std::move(result);
  return true;
}

}  // namespace reshard
