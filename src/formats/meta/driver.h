// Llama as Meta publishes it, with a file for each tensor-parallel rank.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kMetaFormat{.name = "meta", .framework = Framework::kMeta};

FormatDriver meta_driver();

}  // namespace reshard
