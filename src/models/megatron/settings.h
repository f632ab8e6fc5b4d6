// Sorts Megatron's settings by what they do to the function that the weights compute.
//
// Many settings change that function without changing a name or a shape, so a translation that
// overlooked one would be wrong without a sign. The lists in settings.cc are therefore an
// allow-list. A test fails if the pinned release has a setting that is in none of them.
#pragma once

#include "models/blocks/architecture.h"
#include "state/settings.h"

namespace reshard {

/// Gives a line for each setting that stops a translation of `model`, which these `args` describe.
std::vector<std::string> untranslatable_settings(const Settings& args, const Architecture& model);

/// Gives the checkpoint's `args` without the settings that the user has said to ignore.
Settings heeded_args(const Checkpoint& checkpoint);
Message ignore_setting_hint();

/// Throws if the weights cannot be joined from, or cut for, these numbers of tensor ranks.
void require_known_weight_layout(const Checkpoint& checkpoint, int64_t tp, int64_t etp);

/// Throws if the state of the run's optimizer cannot be given to its parameters.
void require_known_optimizer_layout(const Checkpoint& checkpoint);

/// Throws if a plain DCP is a save of Megatron-FSDP. That renames and splits some weights, so a job
/// that needs the model's own tensors cannot use it.
void refuse_megatron_fsdp(const Checkpoint& checkpoint);

}  // namespace reshard
