// A folder of torch.distributed.checkpoint that holds a job's whole tree.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kDcpFormat{.name = "dcp", .keeps_wrappers = true, .is_one_tree = true};

FormatDriver dcp_driver();

}  // namespace reshard
