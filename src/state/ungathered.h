// ZeRO-3 and FSDP1 leave stand-ins in a model's parameters between their steps: empty tensors, or
// one rank's flat piece. A state dict that was saved without gathering has those, and no model.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Makes each such stand-in unreadable, with an error that says how it came about.
void refuse_ungathered_weights(Checkpoint& checkpoint);

}  // namespace reshard
