// The one .ckpt file of PyTorch Lightning. Its sharded saves are read as a DCP or as DeepSpeed's.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kLightningFormat{.name = "lightning", .keeps_wrappers = true};

FormatDriver lightning_driver();

}  // namespace reshard
