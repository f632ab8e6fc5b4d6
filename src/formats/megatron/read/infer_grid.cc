#include <algorithm>

#include "base/text.h"
#include "formats/megatron/read/read.h"
#include "models/megatron/names.h"
#include "models/rules/degree.h"
#include "state/parameters.h"

namespace reshard {
namespace {

/// One more than the highest of each number in the folders' names.
Dims extents_of(std::span<const std::string> rank_folders) {
  Dims extents{1};
  for (const std::string& name : rank_folders) {
    const std::vector<std::string> parts = split(replaced(name, "mp_rank_", ""), '_');
    extents.resize(std::max(extents.size(), parts.size()), 1);
    for (size_t i = 0; i < parts.size(); ++i)
      extents[i] = std::max(
          extents[i], std::min<int64_t>(parse_count(parts[i]).value_or(0), INT32_MAX - 1) + 1);
  }
  return extents;
}

/// The router has a row for each expert of the whole model.
int64_t expert_ranks_in(std::span<const Parameter> parameters) {
  const int64_t own = count_experts(parameters);
  const auto router = std::ranges::find_if(
      parameters, [](const Parameter& one) { return one.name.ends_with(".router.weight"); });
  if (own == 0 || router == parameters.end() || shape_of(*router).empty()) return 0;
  return std::clamp<int64_t>(shape_of(*router)[0] / own, 1, INT32_MAX);
}

}  // namespace

Grid infer_grid(std::span<const std::string> rank_folders, const Chunks& first,
                std::optional<int64_t> recorded_tensor_ranks, Checkpoint& checkpoint) {
  const Dims extents = extents_of(rank_folders);
  Grid grid;
  grid.tp = grid.etp =
      tensor_ranks_of(first[0], /*files=*/extents[0], recorded_tensor_ranks, checkpoint);
  grid.ep = expert_ranks_in(first[0]);
  if (grid.ep == 0) grid.ep = extents.size() == 3 ? extents[2] : 1;
  if (extents.size() > (grid.ep > 1 ? 2 : 1)) grid.pp = std::max<int64_t>(extents[1], 2);
  return grid;
}

}  // namespace reshard
