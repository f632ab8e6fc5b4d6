// Reads a model's description from Megatron's `args`, and writes it there.
#pragma once

#include "models/blocks/architecture.h"
#include "state/settings.h"

namespace reshard {

Architecture architecture_in_args(const Settings& args);

/// Makes the `args` that Megatron checks on loading, and that --use-checkpoint-args builds from.
/// A setting that Megatron has no form for is left out, which reading them back shows.
Document args_for(const Architecture& model);

}  // namespace reshard
