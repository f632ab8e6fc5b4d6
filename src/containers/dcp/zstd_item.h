// DCP items inside a zstd frame.
#pragma once

#include "core/value.h"

namespace reshard {

/// Any item, expanded in memory.
Document load_zstd_value(const SourcePtr& frame);

/// An item that is one tensor, of any size: only its headers are expanded now. Throws Malformed.
Document load_zstd_tensor(const SourcePtr& frame);

}  // namespace reshard
