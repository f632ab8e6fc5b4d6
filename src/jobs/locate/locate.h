// Finds the one checkpoint that a user's path stands for.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// A checkpoint that has been found but not yet read, with the folder that holds it.
struct Located {
  Candidate candidate;
  Location folder;
  std::vector<Location> side_files;
  std::vector<Location> side_folders;
  /// The note on the other checkpoints that were passed over.
  Notes notes;
};

/// The files in a folder that no checkpoint claims.
std::vector<Location> side_files_in(const Location& path);

/// `path` may be a run folder, a checkpoint folder, an inner folder or one file of a checkpoint.
Located locate(const Location& path, const SourceOptions& choice);

/// The files of a checkpoint that exist, including the side files that a framework would load.
std::vector<Location> files_of(const Located& located);

/// Gives an error if a job has moved only some of its files into the checkpoint's folder.
std::optional<Error> unfinished_commit_in(const Located& located);

}  // namespace reshard
