// Whole tensors in one file, or in shards with an index, under Hugging Face's names.
#pragma once

#include "containers/safetensors.h"
#include "reshard/options.h"

namespace reshard {

inline constexpr int64_t kDefaultShardBytes = 5'000'000'000;

/// Plans one file called `whole_name`, or shards and an index if `max_shard_bytes` is exceeded. A
/// tensor is never split, so one above the limit has a shard to itself.
Plan plan_weight_files(const std::vector<NamedTensor>& tensors, WeightsFormat format,
                       const std::string& whole_name, int64_t max_shard_bytes,
                       const SafetensorsMetadata& metadata = {});

/// The files in `folder` that belong to `whole_name`: itself, an index, shards. The one that makes
/// the others look complete comes first.
std::vector<std::string> weight_files_in(const Location& folder, std::string_view whole_name);

}  // namespace reshard
