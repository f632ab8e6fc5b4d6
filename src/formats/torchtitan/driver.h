// Weights for torchtitan: a DCP that has them at its top, under torchtitan's names. The driver for
// DCP reads such a folder.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kTorchtitanFormat{.name = "torchtitan", .framework = Framework::kMeta};

FormatDriver torchtitan_driver();

}  // namespace reshard
