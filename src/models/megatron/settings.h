// Refuses the settings of a Megatron run that a job cannot honour: those that change what the
// weights compute, and those that lay the files out in an unknown way. The user can have any of
// them ignored.
//
// Many settings change the model without changing a name or a shape, so a translation that
// overlooked one would be wrong without a sign. The lists in settings.cc are therefore an
// allow-list. A test fails if the pinned release has a setting that is in none of them.
#pragma once

#include "models/blocks/architecture.h"
#include "state/settings.h"

namespace reshard {

/// Gives a line for each setting of the checkpoint that stops a translation. `model` is what its
/// `args` describe. Each of its `refused_settings` must start with the name of a setting.
std::vector<std::string> untranslatable_settings(const Checkpoint& checkpoint,
                                                 const Architecture& model);
/// Gives the hint for an error that lists such settings.
Message ignore_setting_hint();

/// Throws if the weights cannot be joined from, or cut for, these numbers of tensor ranks.
void require_known_weight_layout(const Checkpoint& checkpoint, int64_t tp, int64_t etp);

/// Throws if the state of the run's optimizer cannot be given to its parameters.
void require_known_optimizer_layout(const Checkpoint& checkpoint);

}  // namespace reshard
