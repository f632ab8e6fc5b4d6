// Whole tensors in one file, or in shards with an index, under Hugging Face's names.
#pragma once

#include <string>
#include <vector>

#include "containers/safetensors.h"
#include "core/plan.h"
#include "core/state_dict.h"
#include "reshard/options.h"

namespace reshard {

inline constexpr int64_t kDefaultShardBytes = 5'000'000'000;

/// `whole_name` is the name for a single file. A tensor is never split, so one that exceeds
/// `max_shard_bytes` has a shard to itself.
Plan plan_weight_files(const std::vector<NamedTensor>& tensors, WeightsFormat format,
                       const std::string& whole_name, int64_t max_shard_bytes,
                       const SafetensorsMetadata& metadata = {});

/// The files in `folder` that belong to `whole_name`: itself, an index, shards. The one that makes
/// the others look complete comes first.
std::vector<std::string> weight_files_in(const Location& folder, std::string_view whole_name);

}  // namespace reshard
