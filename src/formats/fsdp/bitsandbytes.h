// The 8-bit and paged optimizers of bitsandbytes keep their moments in a nested dict, which hides
// them from FSDP. So FSDP neither gathers them when it saves nor cuts them when it loads.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Makes the moments unreadable if they are only one rank's share of them.
void refuse_ungathered_state(Checkpoint& checkpoint, const Location& file);

/// Throws if there is such state, since each rank of the new job would get it unsharded.
void require_shardable_state(const Checkpoint& checkpoint);

}  // namespace reshard
