#pragma once

#include "formats/dcp/detect.h"
#include "formats/dcp/write.h"

namespace reshard {

inline FormatDriver dcp_support() {
  return {
      detect_dcp,
      {{Format::kDcp, "dcp", Framework::kPyTorch, write_dcp, {"--dp", "--vocab-size", "--like"}}}};
}

}  // namespace reshard
