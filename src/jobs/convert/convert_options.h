#pragma once

#include "reshard/options.h"

namespace reshard {

/// Throws for an option that is out of range, or that means nothing for `format`.
void check_convert_options(const ConvertOptions& options, Format format);

}  // namespace reshard
