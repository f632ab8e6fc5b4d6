#pragma once

#include "formats/deepspeed/detect.h"
#include "formats/deepspeed/write/write.h"

namespace reshard {

inline FormatDriver deepspeed_support() {
  const std::vector<std::string_view> options{
      "--dp",         "--tp",   "--pp",         "--stage-layers",   "--vocab-multiple",
      "--vocab-size", "--like", "--zero-stage", "--sub-group-size", "--round-robin"};
  return {detect_deepspeed,
          {{Format::kDeepSpeed, "deepspeed", Framework::kDeepSpeed, write_deepspeed, options}}};
}

}  // namespace reshard
