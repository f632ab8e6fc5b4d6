#pragma once

#include "formats/driver.h"

namespace reshard::deepspeed {

Checkpoint read_tag_folder(const Folder& folder, const ReadOptions& options);

}  // namespace reshard::deepspeed
