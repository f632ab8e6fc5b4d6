#pragma once

#include "formats/file/detect.h"

namespace reshard {

inline Support file_support() { return {detect_files}; }

}  // namespace reshard
