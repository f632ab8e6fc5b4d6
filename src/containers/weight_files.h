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

/// The tensors of each shard, and the totals for the index. The index leaves out an unset `numel`.
struct Shards {
  std::vector<std::vector<NamedTensor>> contents;
  int64_t size_bytes = 0;
  std::optional<int64_t> numel;
};

/// Plans the files for a caller that has filled the shards itself.
Plan plan_shards(Shards shards, WeightsFormat format, const std::string& whole_name,
                 const SafetensorsMetadata& metadata = {});

/// The files in `folder` that belong to `whole_name`: itself, an index, shards. The one that makes
/// the others look complete comes first.
std::vector<std::string> weight_files_in(const Location& folder, std::string_view whole_name);

}  // namespace reshard
