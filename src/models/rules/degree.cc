#include <algorithm>

#include "base/text.h"
#include "models/rules/joiner.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard {

/// Divides the hidden size by the width of a rank's attention. Gives nothing for unknown names.
static std::optional<int64_t> tensor_ranks_in_shapes(std::span<const Parameter> share) {
  // The projection after attention has as many inputs as the rank has rows of queries, with
  // grouped keys too.
  for (const Parameter& parameter : share) {
    const auto ends_in = [&](std::string_view end) { return parameter.name.ends_with(end); };
    if (!ends_in("attention.linear_proj.weight") && !ends_in("attention.dense.weight") &&
        !ends_in("attention.output.dense.weight") && !ends_in("attention.wo.weight")) {
      continue;
    }
    const Dims& shape = shape_of(parameter);
    if (shape.size() != 2 || shape[1] == 0 || shape[0] % shape[1] != 0) break;
    const int64_t ranks = shape[0] / shape[1];
    if (ranks >= 1 && ranks <= UINT16_MAX) return ranks;
  }
  return std::nullopt;
}

int64_t tensor_ranks_of(std::span<const Parameter> share, int64_t files,
                        std::optional<int64_t> recorded, Checkpoint& checkpoint) {
  if (recorded) return *recorded;
  const std::optional<int64_t> by_shapes = tensor_ranks_in_shapes(share);
  // Models that normalize each head often have heads that add up to more than the hidden size.
  // Their shapes then give too few ranks.
  const bool may_have_wide_heads = std::ranges::any_of(
      share, [](const Parameter& one) { return contains(one.name, ".q_layernorm."); });
  checkpoint.origin.may_lack_ranks = by_shapes < files || may_have_wide_heads;
  return std::max(by_shapes.value_or(1), files);
}

std::vector<Location> tensor_rank_files(const Location& folder, int64_t ranks, int64_t found,
                                        std::string (*name_of_rank)(int64_t)) {
  if (found > ranks) {
    throw damaged("{}: the checkpoint has only {}", (folder / name_of_rank(found - 1)),
                  counted(ranks, "rank"))
        .with_cause(Cause::kMixedSaves);
  }
  std::vector<Location> files;
  for (int64_t rank = 0; rank < std::min<int64_t>(ranks, UINT16_MAX); ++rank)
    files.push_back(folder / name_of_rank(rank));
  require_files(files, folder.string());
  return files;
}

}  // namespace reshard
