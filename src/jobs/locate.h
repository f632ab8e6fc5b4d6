// From whatever the user points at to one checkpoint.
#pragma once

#include "formats/format.h"
#include "reshard/options.h"

namespace reshard {

struct Located {
  Candidate candidate;
  fs::path folder;
  std::vector<fs::path> side_files;
  /// What else was found.
  std::vector<std::string> notes;
};

/// The files in a folder that no checkpoint claims.
std::vector<fs::path> side_files_in(const fs::path& path);

Located locate(const fs::path& path, const SourceOptions& choice);

/// Every file that is there of it, with its side files.
std::vector<fs::path> files_of(const Located& located);

/// The key in `wanted` is taken from `options`.
ReadOptions read_options(const SourceOptions& options, Wanted wanted);
Checkpoint read_located(const Located& located, const ReadOptions& options);

/// Locates and reads it.
Checkpoint open_checkpoint(const fs::path& path, const SourceOptions& options, Wanted wanted);

}  // namespace reshard
