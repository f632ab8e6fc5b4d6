#pragma once

#include "formats/meta/detect.h"

namespace reshard {

inline FormatDriver meta_support() { return {detect_meta}; }

}  // namespace reshard
