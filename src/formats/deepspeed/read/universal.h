// A Universal checkpoint's zero/<parameter>/<slot>.pt: {"param": the whole tensor} if it was made
// from stages 1 or 2, and a bare flat tensor if from stage 3.
#pragma once

#include "formats/deepspeed/files.h"

namespace reshard::deepspeed {

/// Gives each of the model-parallel `ranks` its groups, and its optimizer's other settings.
void add_universal_groups(const TagFolder& tag, std::span<Checkpoint> ranks);

/// Gives the joined model its master weights, and the weights that the model files lack.
void add_universal_state(const TagFolder& tag, bool reads_state, Checkpoint& whole);

}  // namespace reshard::deepspeed
