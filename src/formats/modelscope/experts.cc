#include "formats/modelscope/experts.h"

#include <map>
#include <set>

#include "base/text.h"
#include "containers/torch/save.h"
#include "models/blocks/blocks.h"
#include "models/megatron/names.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

constexpr std::string_view kFilePattern = "layer_#_expert_#_mp_rank_#_model_states.pt";
constexpr std::string_view kDeepSpeedExperts = ".deepspeed_moe.experts.deepspeed_experts.";

std::string expert_file_name(int64_t layer, int64_t expert, int64_t rank) {
  return formatted("layer_{}_expert_{}_mp_rank_{:02}_model_states.pt", layer, expert, rank);
}

}  // namespace

bool is_expert_file(std::string_view file_name) {
  return match_numbered(kFilePattern, file_name).has_value();
}

bool is_in_expert_file(std::string_view name) { return contains(name, kDeepSpeedExperts); }

std::vector<Location> expert_files(const Folder& folder, int64_t rank,
                                   std::span<const Parameter> dense) {
  std::vector<Location> files;
  std::set<std::string> expected;
  int64_t layer = 0;
  for (const Parameter& router : dense) {
    if (!router.name.ends_with(".deepspeed_moe.gate.wg.weight") || shape_of(router).empty())
      continue;
    for (int64_t expert = 0; expert < std::min<int64_t>(shape_of(router)[0], UINT16_MAX); ++expert)
      files.push_back(folder / *expected.insert(expert_file_name(layer, expert, rank)).first);
    ++layer;
  }
  for (const std::string& name : folder.names) {
    const std::optional<Dims> numbers = match_numbered(kFilePattern, name);
    if (numbers && numbers->back() == rank && !expected.contains(name)) {
      throw damaged("{}: no router of this GPT-MoE has such an expert", folder / name)
          .with_cause(Cause::kMixedSaves);
    }
  }
  require_files(files, folder.path.string());
  return files;
}

std::optional<bool> has_cut_experts(std::span<const Parameter> share, int64_t ranks) {
  // An expert is as wide as a dense MLP, which the ranks always cut.
  std::array<int64_t, 2> widths{};
  for (const Parameter& one : share) {
    if (one.name.ends_with(".dense_h_to_4h.weight") && !shape_of(one).empty() &&
        !contains(one.name, ".mlp.mlp."))
      widths.at(is_in_expert_file(one.name) ? 1 : 0) = shape_of(one)[0];
  }
  const auto [dense, expert] = widths;
  if (ranks == 1 || expert == 0 || (expert != dense && expert != dense * ranks))
    return std::nullopt;
  return expert == dense;
}

std::vector<Rule> expert_rules(bool are_cut) {
  if (are_cut) return {};
  // A residual MoE has one more MLP of the experts' kind.
  return {{{formatted("*{}*", kDeepSpeedExperts), "*.mlp.mlp.*"}}};
}

std::vector<Output> take_expert_files(std::vector<NamedTensor>& weights, int64_t rank,
                                      const Path& folder) {
  std::map<int64_t, std::map<int64_t, std::vector<NamedTensor>>> layers;
  for (NamedTensor& weight : std::exchange(weights, {})) {
    const size_t at = weight.name.find(kDeepSpeedExperts);
    const std::optional<Numbered> layer = layer_in(weight.name);
    const std::optional<InStack> expert =
        at != std::string::npos
            ? in_stack(kDeepSpeedExperts, std::string_view(weight.name).substr(at))
            : std::nullopt;
    (layer && expert ? layers[layer->number][expert->layer] : weights).push_back(std::move(weight));
  }
  std::vector<Output> files;
  int64_t position = 0;
  for (const auto& [layer, experts] : layers) {
    for (const auto& [expert, tensors] : experts)
      files.push_back(Output::of(folder / expert_file_name(position, expert, rank),
                                 lay_out_torch_save(tensors)));
    ++position;
  }
  return files;
}

}  // namespace reshard
