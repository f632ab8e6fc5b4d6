// The job that writes one part of a checkpoint as whole tensors.
#pragma once

#include "formats/hf/write.h"
#include "jobs/locate.h"
#include "jobs/select.h"

namespace reshard {

inline constexpr int64_t kDefaultShardBytes = 5'000'000'000;

struct MergeOptions {
  Choice choice;
  std::string key;
  fs::path shapes;
  Part part = Part::kModel;
  Selection selection;
  /// By default what the output's name says, or else safetensors.
  std::optional<WeightsFormat> format;
  /// By default `kDefaultShardBytes` for a folder, and no limit for a file.
  std::optional<int64_t> max_shard_bytes;
};

/// `out` is a file if its name ends in .safetensors, .bin, .pt or .pth, and otherwise a folder.
JobReport merge(const fs::path& checkpoint, const fs::path& out, const MergeOptions& options,
                const JobSettings& settings);

/// The name that transformers looks for.
std::string model_file_name(WeightsFormat format);

/// What is in `folder` that a file or shards called `name` would replace, hide or be hidden by.
Destination weights_destination(const fs::path& folder, const std::string& name);

/// Tells the user what a file of whole tensors has no room for.
void note_what_is_left_out(const Checkpoint& checkpoint, Job& job);

}  // namespace reshard
