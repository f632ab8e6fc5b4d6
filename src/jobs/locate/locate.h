// From whatever the user points at to one checkpoint.
#pragma once

#include "formats/driver.h"
#include "reshard/options.h"

namespace reshard {

struct Located {
  Candidate candidate;
  Location folder;
  std::vector<Location> side_files;
  std::vector<Location> side_folders;
  /// What else was found.
  Notes notes;
};

/// The files in a folder that no checkpoint claims.
std::vector<Location> side_files_in(const Location& path);

Located locate(const Location& path, const SourceOptions& choice);

/// Every file that is there of it, with its side files.
std::vector<Location> files_of(const Located& located);

/// Says so if a job has moved only some of its files into the checkpoint's folder.
std::optional<Error> unfinished_commit_in(const Located& located);

}  // namespace reshard
