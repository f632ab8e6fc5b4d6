#pragma once

#include "formats/hf/detect.h"
#include "formats/hf/folder.h"

namespace reshard {

inline FormatDriver hf_support() {
  return {detect_hf,
          {{Format::kHuggingFace,
            "hf",
            Framework::kTransformers,
            write_hf_folder,
            {"--vocab-size", "--like", "--max-shard-size"}}}};
}

}  // namespace reshard
