// Spells `args` as the command line that gives them in the pinned release of Megatron.
#pragma once

#include "state/settings.h"

namespace reshard {

struct MegatronFlags {
  /// Each word is quoted for a shell where it needs that.
  std::string line;
  /// The settings that Megatron has no flag for, each as "name = value".
  std::vector<std::string> without_flag;
};

/// Takes the `args` that `args_for` has made, and that a writer has added the degrees to.
MegatronFlags flags_for(const Settings& args);

}  // namespace reshard
