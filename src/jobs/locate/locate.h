// From whatever the user points at to one checkpoint.
#pragma once

#include "formats/format.h"
#include "reshard/options.h"

namespace reshard {

struct Located {
  Candidate candidate;
  fs::path folder;
  std::vector<fs::path> side_files;
  std::vector<fs::path> side_folders;
  /// What else was found.
  std::vector<Note> notes;
};

/// The files in a folder that no checkpoint claims.
std::vector<fs::path> side_files_in(const fs::path& path);

/// A path that stays right if the caller changes its working folder before it reads.
fs::path lasting_path(const fs::path& path);
Located locate(const fs::path& path, const SourceOptions& choice);

/// Every file that is there of it, with its side files.
std::vector<fs::path> files_of(const Located& located);

/// Says so if a job has moved only some of its files into the checkpoint's folder.
std::optional<Error> unfinished_commit_in(const Located& located);
/// The key and the optimizer's order in `wanted` are taken from `options`.
ReadOptions read_options(const SourceOptions& options, PartsToRead wanted);
/// Reads it as its files are, without a look at whether they belong together.
Checkpoint read_located(const Located& located, const ReadOptions& options);
/// Reads it, and refuses it if it is damaged.
Checkpoint read_checked(const Located& located, const ReadOptions& options);

/// Locates it, and calls `read_checked`.
Checkpoint open_checkpoint(const fs::path& path, const SourceOptions& options, PartsToRead wanted);

}  // namespace reshard
