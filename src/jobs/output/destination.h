// What is in an output's way. A file is only ever displaced if it has the name of a new file, or if
// it is provably part of an earlier checkpoint that would be loaded with the new one.
#pragma once

#include <functional>

#include "formats/driver.h"
#include "storage/files.h"

namespace reshard {

struct Destination {
  /// Files there that the output replaces, or that would hide it. They go, in this order. Each is
  /// a path relative to the folder.
  std::vector<std::string> displaced;
  /// Files there that the output would hide. They stay.
  std::vector<std::string> hidden;
  /// What else is there, for an output that wants a folder of its own. It stays.
  std::vector<std::string> kept;
  /// Set if the source is about to be removed.
  bool is_only_copy = false;
  /// Set for a stand-in for another tool, which replaces its output without being told to.
  bool is_forced = false;
};

/// Looks at what is in the way. It is asked again once no other job can change that.
using DestinationFinder = std::function<Destination()>;

/// An output path without ".." after folders that do not exist yet, which would hide what is there.
Location resolved_output(const Location& out);

/// The name that transformers looks for.
std::string model_file_name(WeightsFormat format);

/// Displaces only the files that have the name of one in the plan.
Destination files_destination(const Location& folder, const Plan& plan);

/// What is in `folder` that a file or shards called `name` would replace, hide or be hidden by.
Destination weights_destination(const Location& folder, const std::string& name);

/// For a Hugging Face folder.
Destination export_destination(const Location& folder, const Plan& plan);

/// For a checkpoint that a job resumes from. `model_index` tells accelerate's models apart.
Destination training_destination(const Location& folder, const Plan& plan, int64_t model_index);

}  // namespace reshard
