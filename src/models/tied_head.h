#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// transformers does not save a head that is tied to the input embedding; only config.json records
/// it. This gives the embedding that second name again.
void restore_tied_head(Checkpoint& checkpoint);

}  // namespace reshard
