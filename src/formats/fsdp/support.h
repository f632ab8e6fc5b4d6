#pragma once

#include "formats/fsdp/detect.h"
#include "formats/fsdp/write.h"

namespace reshard {

inline FormatDriver fsdp_support() {
  const std::vector<std::string_view> options{"--dp", "--vocab-size", "--like"};
  return {detect_fsdp,
          {{Format::kFsdp, "fsdp", Framework::kPyTorch, write_fsdp_sharded, options},
           {Format::kFsdpFull, "fsdp-full", Framework::kPyTorch, write_fsdp_full, options}}};
}

}  // namespace reshard
