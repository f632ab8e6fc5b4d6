#pragma once

#include "formats/lone_file.h"

namespace reshard {

inline FormatDriver file_support() { return {detect_files}; }

}  // namespace reshard
