#pragma once

#include "formats/fsdp/saves.h"

namespace reshard {

Checkpoint read_fsdp(const FsdpSave& model, const std::optional<FsdpSave>& optimizer,
                     const ReadOptions& options);

}  // namespace reshard
