#pragma once

#include "formats/format.h"

namespace reshard {

/// One DCP of the model, the optimizer and all else that was saved with them.
WritePlan write_dcp(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
