// Gives an optimizer the parameter groups of another job. torch loads groups by their position, so
// they must be the job's own.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Sorts the parameters into the groups of `job`. Each keeps the settings that it had. Throws if a
/// group would mix settings. Does nothing if the groups are already the same.
void take_groups_of(const Checkpoint& job, Checkpoint& checkpoint);

}  // namespace reshard
