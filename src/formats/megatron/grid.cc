#include "formats/megatron/grid.h"

#include <algorithm>
#include <numeric>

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

Dims stage_layers_in(const Settings& args, const Grid& grid) {
  const int64_t stages = grid.pp * grid.vpp;
  if (!args.has("num_layers") || args.has("pipeline_model_parallel_layout") ||
      stages > kMaxWorldSize)
    return {};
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
  grid.stage_layers = stage_layers_in(args, grid);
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
