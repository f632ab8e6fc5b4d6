// Tells Megatron's distributed checkpoints from a plain DCP, whose tensors are read in another way.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Throws if the DCP in `folder` is Megatron's and has lost its metadata.json. Megatron writes that
/// file last, and stacks the layers in its tensors, so the rest is no plain DCP.
void require_megatron_metadata(const Location& folder, std::span<const Leaf> leaves);
/// Throws if a plain DCP is a save of Megatron-FSDP. That renames and splits some weights, so a job
/// that needs the model's own tensors cannot use it.
void refuse_megatron_fsdp(const Checkpoint& checkpoint);

}  // namespace reshard
