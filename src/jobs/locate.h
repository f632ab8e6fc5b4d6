// From whatever the user points at to one checkpoint.
#pragma once

#include "formats/format.h"

namespace reshard {

struct Choice {
  /// Picks among several checkpoints: a name or path below the given folder, or "latest".
  std::string tag;
  /// Picks among several models that accelerate saved together.
  std::optional<int64_t> model_index;
};

struct Located {
  Candidate candidate;
  std::vector<fs::path> side_files;
  /// What else was found.
  std::vector<std::string> notes;
};

Located locate(const fs::path& path, const Choice& choice);

/// Locates and reads it.
Checkpoint open_checkpoint(const fs::path& path, const Choice& choice, const ReadOptions& options);

}  // namespace reshard
