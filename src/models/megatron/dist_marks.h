// Tells Megatron's `torch_dist` from a plain DCP, whose tensors would be read in another way.
#pragma once

#include <filesystem>

#include "core/state_dict.h"

namespace reshard {

/// Throws if the DCP in `folder` is Megatron's and has lost its metadata.json. Megatron writes that
/// file last, and stacks the layers in its tensors, so the rest is no plain DCP.
void require_megatron_metadata(const std::filesystem::path& folder, std::span<const Leaf> leaves);

}  // namespace reshard
