// Reads files one by one, in whichever container, apart from any checkpoint that they belong to.
#pragma once

#include <set>

#include "base/location.h"
#include "containers/safetensors.h"
#include "core/state_dict.h"

namespace reshard {

/// One file, or the files of one DCP, as far as they can be read. This is for checking them.
struct StoredFile {
  Location path;
  /// The tensors and integers under the file's own keys. What is missing or damaged of a DCP reads
  /// as zeros.
  StateDict leaves;
  /// The records of a zip whose CRC is still to be checked.
  std::vector<SourcePtr> records;
  /// The CRCs of the records that hold tensor data.
  std::vector<uint32_t> storage_crcs;
  /// The globals that the file's pickles name, as "module.name".
  std::set<std::string> globals;
  std::vector<Error> problems;
  /// Data files of a DCP that its metadata do not name.
  std::vector<Location> surplus;
};

/// Whether a path has the extension of a kind of file that can be checked.
bool may_hold_state(const Location& path);
/// Reads the files, and skips those of unknown kinds. A DCP's tensors are opened only `with_items`.
std::vector<StoredFile> read_stored_files(std::span<const Location> paths, bool with_items);

/// Whether torch, NumPy and the training frameworks put this global into ordinary checkpoints.
bool is_usual_global(std::string_view global);

struct StateFile {
  /// The kind of file: "safetensors" or "torch".
  std::string_view container;
  StateDict leaves;
  /// The metadata of a safetensors header, without entries that only describe this one file.
  SafetensorsMetadata metadata;
};

/// Reads a safetensors or a torch.save file, telling them apart by content and never by name.
StateFile read_state_file(const Location& path);

}  // namespace reshard
