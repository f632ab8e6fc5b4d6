// Megatron's `torch_dist` format: a DCP of whole, stacked tensors, and the common state in
// common.pt or, from release 0.19 on, in an item of its own.
#pragma once

#include "formats/driver.h"

namespace reshard {

Checkpoint read_megatron_dist(const Location& folder, const ReadOptions& options);

}  // namespace reshard
