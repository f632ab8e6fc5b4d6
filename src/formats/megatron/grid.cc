#include "formats/megatron/grid.h"

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "models/megatron/args.h"

namespace reshard {
namespace {

std::vector<Grid::Rank> ranks_of(const Grid& grid, int64_t on_each_stage) {
  if (on_each_stage > kMaxWorldSize / grid.pp)
    throw Malformed("the degrees come to more than {} ranks", kMaxWorldSize);
  std::vector<Grid::Rank> ranks;
  for (int64_t stage = 0; stage < grid.pp; ++stage) {
    for (int64_t i = 0; i < on_each_stage; ++i) {
      ranks.push_back({stage, i % grid.tp, i / grid.etp % grid.ep, i % grid.etp, i < grid.tp,
                       i < grid.etp * grid.ep});
    }
  }
  return ranks;
}

/// Writes out the repeats in a layout, as in "Et*3|(tt|)*2,mL".
std::string expanded(std::string_view layout) {
  constexpr size_t kLongest = 1 << 20;
  std::string letters;
  size_t group = 0;
  size_t repeated = 0;
  for (size_t i = 0; i < layout.size(); ++i) {
    if (layout[i] == '(') {
      group = letters.size();
    } else if (layout[i] == ')') {
      repeated = group;
    } else if (layout[i] == '*') {
      const size_t end = std::min(layout.find_first_not_of("0123456789", i + 1), layout.size());
      const int64_t count = parse_count(layout.substr(i + 1, end - i - 1)).value_or(1);
      const std::string part = letters.substr(std::min(repeated, letters.size()));
      letters.resize(letters.size() - part.size());
      for (int64_t copy = 0; copy < count && !part.empty() && letters.size() < kLongest; ++copy)
        letters += part;
      i = end - 1;
    } else if (layout[i] != ',') {
      repeated = letters.size();
      letters += layout[i];
    }
  }
  return letters;
}

/// Gives the letters of each virtual stage, if the args list the stages. A 't' is a layer, and an
/// 'm' a step of multi-token prediction.
std::vector<std::string> listed_stages(const Settings& args) {
  if (std::string pattern(hybrid_pattern_in(args)); contains(pattern, "|")) {
    std::ranges::replace_if(pattern, [](char letter) { return letter != '|'; }, 't');
    return split(pattern, '|');
  }
  const Value layout = args.get("pipeline_model_parallel_layout");
  if (layout.is(Value::Kind::kString)) return split(expanded(layout.text()), '|');
  if (!layout.is_sequence()) return {};
  return mapped(layout.items(), [](Value stage) {
    std::string letters;
    for (const Value part : stage.items())
      letters += part.is_string("decoder") ? "t" : part.is_string("mtp") ? "m" : "";
    return letters;
  });
}

void take_listed_stages(std::span<const std::string> stages, Grid& grid) {
  if (stages.empty() || std::ssize(stages) % grid.pp != 0) return;
  grid.vpp = std::ssize(stages) / grid.pp;
  for (const std::string& letters : stages) {
    if (contains(letters, "m")) grid.mtp_stage = grid.stage_layers.size();
    grid.stage_layers.push_back(std::ranges::count(letters, 't'));
  }
}

Dims stage_layers_in(const Settings& args, const Grid& grid) {
  const int64_t stages = grid.pp * grid.vpp;
  if (!args.has("num_layers") || stages > kMaxWorldSize) return {};
  const std::optional<int64_t> first = args.count("decoder_first_pipeline_num_layers");
  const std::optional<int64_t> last = args.count("decoder_last_pipeline_num_layers");
  const int64_t for_embedding = args.is_set("account_for_embedding_in_pipeline_split") ? 1 : 0;
  const int64_t for_loss = args.is_set("account_for_loss_in_pipeline_split") ? 1 : 0;
  const int64_t shared = args.required_count("num_layers") + for_embedding + for_loss -
                         first.value_or(0) - last.value_or(0);
  const int64_t each = shared / std::max<int64_t>(1, grid.pp - (first ? 1 : 0) - (last ? 1 : 0));
  Dims layers;
  for (int64_t i = 0; i < stages; ++i) {
    const int64_t stage = i % grid.pp;
    const int64_t on_last = stage == grid.pp - 1 ? last.value_or(each) : each;
    layers.push_back((stage == 0 ? first.value_or(on_last) : on_last) / grid.vpp);
  }
  layers.front() -= for_embedding;
  layers.back() -= for_loss;
  return layers;
}

}  // namespace

Grid Grid::in_args(const Settings& args) {
  Grid grid{.tp = args.count("tensor_model_parallel_size")
                      .value_or(args.count("model_parallel_size").value_or(1)),
            .pp = args.count("pipeline_model_parallel_size").value_or(1),
            .vpp = args.count("virtual_pipeline_model_parallel_size").value_or(1),
            .ep = args.count("expert_model_parallel_size").value_or(1)};
  grid.etp = args.is_set("num_experts")
                 ? args.count("expert_tensor_parallel_size").value_or(grid.tp)
                 : grid.tp;
  const std::vector<std::string> stages = listed_stages(args);
  if (!stages.empty() || args.has("pipeline_model_parallel_layout")) {
    take_listed_stages(stages, grid);
  } else {
    grid.stage_layers = stage_layers_in(args, grid);
  }
  return grid;
}

std::vector<Grid::Rank> Grid::saving_ranks() const {
  return ranks_of(*this, std::max(tp, etp * ep));
}

std::vector<Grid::Rank> Grid::loading_ranks() const {
  return ranks_of(*this, std::lcm(tp, std::min(etp * ep, kMaxWorldSize + 1)));
}

std::string Grid::folder_of(const Rank& rank) const {
  return formatted("mp_rank_{:02}{}{}", rank.tensor, pp > 1 ? formatted("_{:03}", rank.stage) : "",
                   ep > 1 ? formatted("_{:03}", rank.expert) : "");
}

void Grid::record_in(Origin& origin) const {
  origin.degrees = {.tp = tp, .pp = pp, .ep = ep, .vpp = vpp, .etp = etp};
  origin.stage_layers = stage_layers;
}

}  // namespace reshard
