// The DCP that HuggingFaceStorageWriter(save_distributed=True) writes: a safetensors file of chunks
// for each rank and group of tensors, and no metadata file.
#pragma once

#include "base/location.h"
#include "containers/dcp/read.h"

namespace reshard {

/// The numbers are the rank, the group and the number of groups, all counted from one.
inline constexpr std::string_view kSafetensorsShardPattern = "shard-#-model-#-of-#.safetensors";

DcpContents read_safetensors_shards(const Location& folder, const std::vector<std::string>& names);

}  // namespace reshard
