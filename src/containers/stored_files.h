// Files taken one by one, whatever checkpoint they belong to and whatever else is missing of it.
#pragma once

#include <set>
#include <span>

#include "base/location.h"
#include "core/state_dict.h"

namespace reshard {

/// One file, or the files of one DCP.
struct StoredFile {
  Location path;
  /// Under the keys that the file gives them. What is missing or damaged of a DCP reads as zeros.
  StateDict leaves;
  /// The records of a zip.
  std::vector<SourcePtr> records;
  /// The CRCs of those that hold elements.
  std::vector<uint32_t> storage_crcs;
  /// What its pickles name, as "module.name".
  std::set<std::string> globals;
  std::vector<Error> problems;
  /// Data files of a DCP that its metadata do not name.
  std::vector<Location> surplus;
};

/// Whether its extension is that of a kind of file that can be checked.
bool may_hold_state(const Location& path);
/// A DCP's tensor items are opened only `with_items`. Files of unknown kinds are passed over.
std::vector<StoredFile> read_stored_files(std::span<const Location> paths, bool with_items);

/// Whether torch, NumPy and the training frameworks put this global into ordinary checkpoints.
bool is_usual_global(std::string_view global);

}  // namespace reshard
