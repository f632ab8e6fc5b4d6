// Which file holds which part of a model. It follows each tensor to its stored bytes, and so is the
// same for every format.
#pragma once

#include "core/state_dict.h"

namespace reshard {

struct RankMap {
  /// A layer, or neighbours that the same files hold.
  struct Row {
    std::string first;
    std::string last;
    int64_t tensors = 0;
    int64_t size_bytes = 0;
    /// By position in `files`: how many of those bytes each has. Of copies only the first counts.
    Dims bytes_in_files;
  };

  std::vector<std::string> files;
  std::vector<Row> rows;

  static RankMap of(std::span<const NamedTensor> tensors);
  /// Merges neighbouring rows until at most so many remain.
  RankMap with_at_most(size_t most_rows) const;
};

}  // namespace reshard
