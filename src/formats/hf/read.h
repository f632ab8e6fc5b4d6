// Reads whole weights from one file or from shards.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// The files that an index names, and what it says is in them.
struct WeightMap {
  std::vector<Location> files;
  /// Each tensor's name, with the position of its file in `files`.
  std::vector<std::pair<std::string, size_t>> file_of_tensor;
};

WeightMap read_weight_map(const Location& index);

/// Reads all tensors in the files, and checks them against `file_of_tensor` unless that is empty.
Checkpoint read_weight_files(const WeightMap& map, const Location& where, const PartsToRead& parts);

/// Finds torchtune's saves, which have transformers' weights in hf_model_<number>_<epoch>.pt. The
/// numbers count from 1, and no index lists them. The files of each epoch are one checkpoint.
std::vector<Candidate> detect_torchtune(const Folder& folder);

}  // namespace reshard
