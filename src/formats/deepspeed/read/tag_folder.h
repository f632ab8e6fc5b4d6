#pragma once

#include "formats/format.h"

namespace reshard::deepspeed {

Checkpoint read_tag_folder(const Folder& folder, const ReadOptions& options);

}  // namespace reshard::deepspeed
