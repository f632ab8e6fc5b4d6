// safetensors:  the header's length (8 bytes) | a JSON header | the tensors' bytes, with no gaps
#pragma once

#include <map>

#include "core/plan.h"
#include "core/state_dict.h"

namespace reshard {

using SafetensorsMetadata = std::map<std::string, std::string>;

struct SafetensorsFile {
  /// The tensors, in the order of their data.
  std::vector<NamedTensor> tensors;
  SafetensorsMetadata metadata;
};

bool starts_like_safetensors(std::string_view head);

SafetensorsFile read_safetensors(const SourcePtr& source);

Layout lay_out_safetensors(std::vector<NamedTensor> tensors, SafetensorsMetadata metadata = {});

}  // namespace reshard
