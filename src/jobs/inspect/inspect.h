// `inspect` says what a checkpoint is and holds.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

Inspection inspect(const Location& checkpoint, const InspectOptions& options);

/// The partition rules that apply to a checkpoint, as the text of a rules file.
std::string inspect_rules(const Location& checkpoint, const SourceOptions& options);

/// Reads all data, and gives fingerprints that do not depend on the format or the sharding.
std::vector<PartDigest> digest(const Location& checkpoint, const SourceOptions& options);

/// Works out which file holds which layers. It follows each tensor to its stored bytes, and so
/// works alike for every format.
RankMap rank_map_of(std::span<const NamedTensor> tensors, const Context& context);
/// Merges neighbouring rows until at most `most_rows` remain.
RankMap with_at_most(const RankMap& map, size_t most_rows);

}  // namespace reshard
