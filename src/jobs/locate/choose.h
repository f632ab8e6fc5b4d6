// Picks one of the checkpoints that lie below a folder.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// A checkpoint that a search has found, and the folder in which it lies.
struct Found {
  Candidate candidate;
  Location folder;
  /// How many levels below the searched folder it lies.
  int depth = 0;
};

struct Chosen {
  Found found;
  /// The tags of the other checkpoints that were found.
  std::vector<std::string> passed_over;
  /// The run's step before the chosen one, if the user asked for the latest.
  std::optional<Found> previous;
};

/// Picks one of `all`, which were found below `root`. A training checkpoint wins wherever it lies,
/// and otherwise the nearest does. If that and the options leave several, the error lists them.
Chosen choose(const Location& root, const std::vector<Found>& all, const SourceOptions& options);

}  // namespace reshard
