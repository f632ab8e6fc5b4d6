// Picks one of the checkpoints that lie below a folder.
#pragma once

#include "formats/driver.h"
#include "reshard/options.h"

namespace reshard {

struct Found {
  Candidate candidate;
  Location folder;
  /// How far below the given folder it lies.
  int depth = 0;
};

struct Chosen {
  Found found;
  std::vector<std::string> passed_over;
  /// If it was chosen as the highest step of a run: the step before it.
  std::optional<Found> previous;
};

/// A training checkpoint wins wherever it lies, and otherwise the nearest does. Where that and the
/// options leave several, the error lists them.
Chosen choose(const Location& root, const std::vector<Found>& all, const SourceOptions& options);

}  // namespace reshard
