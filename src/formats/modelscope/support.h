#pragma once

#include "formats/modelscope/detect.h"
#include "formats/modelscope/write.h"

namespace reshard {

inline FormatDriver modelscope_support() {
  return {
      detect_modelscope,
      {{Format::kModelScope, "modelscope", Framework::kModelScope, write_modelscope, {"--tp"}}}};
}

}  // namespace reshard
