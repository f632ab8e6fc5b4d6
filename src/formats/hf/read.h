#pragma once

#include "formats/driver.h"

namespace reshard {

/// The files that an index names, and what it says is in them.
struct WeightMap {
  std::vector<Location> files;
  std::vector<std::pair<std::string, size_t>> file_of_tensor;
};

WeightMap read_weight_map(const Location& index);

/// Without a `file_of_tensor`, all that the files hold is taken.
Checkpoint read_weight_files(const WeightMap& map, const Location& where,
                             const PartsToRead& wanted);

}  // namespace reshard
