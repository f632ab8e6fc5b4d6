#include "models/experts.h"

#include <array>
#include <map>

#include "core/text.h"

namespace reshard {
namespace {

constexpr std::string_view kGateUp = "experts.gate_up_proj";  // [experts, 2 × width, hidden]
constexpr std::string_view kDown = "experts.down_proj";       // [experts, hidden, width]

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
  const auto leaves = names == ExpertNames::kMixtral
                          ? std::array{"w1", "w3", "w2"}
                          : std::array{"gate_proj", "up_proj", "down_proj"};
  for (int64_t expert = 0; expert < down.shape()[0]; ++expert) {
    for (size_t i = 0; i < stacks.size(); ++i) {
      const Dims& shape = stacks[i].shape();
      weights.push_back({formatted("{}experts.{}.{}.weight", block, expert, leaves[i]),
                         stacks[i].narrow(0, expert, 1).reshape({shape[1], shape[2]})});
    }
  }
}

}  // namespace

std::optional<ExpertNames> expert_names_for(std::string_view model_type) {
  if (is_one_of(model_type, {"mixtral", "minimax", "minimax_m2"})) return ExpertNames::kMixtral;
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
    constexpr std::string_view kLiveBlock = ".mlp.";
    const size_t at = weight.name.find(kLiveBlock);
    if (names == ExpertNames::kMixtral && at != std::string::npos) {
      weight.name.replace(at, kLiveBlock.size(), ".block_sparse_moe.");
    }
  }
  weights = std::move(result);
  return true;
}

}  // namespace reshard
