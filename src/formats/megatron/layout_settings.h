// Settings under which Megatron lays its files out in ways that are not known here. Each is refused
// by its name.
#pragma once

#include "formats/megatron/grid.h"

namespace reshard {

/// Throws if the weights of such a job cannot be joined from this grid, or cut for it.
void require_known_weight_layout(const Checkpoint& checkpoint, const Grid& grid);

/// Throws if the state of such a job's optimizer cannot be given to its parameters.
void require_known_optimizer_layout(const Checkpoint& checkpoint);

}  // namespace reshard
