// Parameters that stay in float32 within a job of 16 bits.
//
// From release 0.20 on, stage 3 keeps those that the model or the config names in float32. It
// splits each group by type before it forms sub-groups, so these parameters come last in the files.
// Stages 1 and 2 cast them like the rest, and keep the group's own order.
#pragma once

#include <unordered_set>

#include "formats/driver.h"

namespace reshard::deepspeed {

/// The names of the parameters that the resuming job keeps in float32 if it runs in `dtype`. They
/// come from a stage 3 save of that job, or else its config, the source or the model's type.
std::unordered_set<std::string> kept_in_float32(const Checkpoint& source,
                                                const WriteOptions& options, DType dtype);

/// Moves the float32 members of a stage 3 save's groups back to their places among the others. That
/// is impossible in a group that is not in the model's order. The name of a member that could not
/// be placed is then returned.
std::optional<std::string> restore_group_order(std::span<OptimizerGroup> groups,
                                               const Settings& model_file);

/// Throws if `restore_group_order` cannot place all members of the source's groups.
void require_group_order(const Checkpoint& source);

}  // namespace reshard::deepspeed
