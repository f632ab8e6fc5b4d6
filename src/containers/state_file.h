// Reads one file that holds a saved tree, in whichever container.
#pragma once

#include "containers/safetensors.h"

namespace reshard {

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
