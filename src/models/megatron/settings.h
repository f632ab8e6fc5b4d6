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

}  // namespace reshard
