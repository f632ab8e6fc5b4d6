#pragma once

#include "formats/megatron/detect.h"
#include "formats/megatron/write/write.h"

namespace reshard {

inline FormatDriver megatron_support() {
  const std::vector<std::string_view> options{"--dp",           "--tp",    "--pp",
                                              "--vpp",          "--ep",    "--etp",
                                              "--stage-layers", "--names", "--vocab-multiple",
                                              "--vocab-size",   "--like"};
  return {detect_megatron,
          {{Format::kMegatron, "megatron", Framework::kMegatron, write_megatron_torch, options},
           {Format::kMegatronDist, "megatron-dist", Framework::kMegatron, write_megatron_dist,
            options}}};
}

}  // namespace reshard
