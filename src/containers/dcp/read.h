// A folder written by torch.distributed.checkpoint, in any of its variants.
#pragma once

#include "containers/stored_files.h"
#include "core/checkpoint.h"

namespace reshard {

/// Whether a file of this name is part of a DCP.
bool is_dcp_file(std::string_view name);

struct DcpContents {
  StateDict leaves;
  /// The caller fills in the origin's format, detail and path.
  Origin origin;
  Notes notes;
};

/// Reads the metadata and checks that the data files are there. Items are opened when needed.
DcpContents read_dcp(const Location& folder);

/// Reads as much as it can of the possibly damaged DCP at `stored.path`, and lists what is wrong in
/// `stored.problems`. The leaves include tensors only if `with_items` is set.
void read_dcp_leniently(StoredFile& stored, bool with_items);

/// HuggingFaceStorageWriter(save_distributed=True) writes no metadata, but a safetensors file of
/// chunks for each rank and group of tensors. The numbers in its name are the rank, the group and
/// the number of groups, all counted from one.
inline constexpr std::string_view kSafetensorsShardPattern = "shard-#-model-#-of-#.safetensors";

/// The part of `read_dcp` that reads such files. `names` lists the folder.
DcpContents read_safetensors_shards(const Location& folder, const std::vector<std::string>& names);

/// Throws if the DCP in `folder` is Megatron's and has lost its metadata.json. Megatron writes that
/// file last, and stacks the layers in its tensors, so the rest is no plain DCP.
void require_megatron_metadata(const Location& folder, std::span<const Leaf> leaves);

}  // namespace reshard
