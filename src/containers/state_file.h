#pragma once

#include <string_view>

#include "base/location.h"
#include "containers/safetensors.h"
#include "core/state_dict.h"

namespace reshard {

struct StateFile {
  /// "safetensors" or "torch".
  std::string_view container;
  StateDict leaves;
  /// What a safetensors header says beyond how this one file was saved.
  SafetensorsMetadata metadata;
};

/// Reads a safetensors or a torch.save file, telling them apart by content and never by name.
StateFile read_state_file(const Location& path);

}  // namespace reshard
