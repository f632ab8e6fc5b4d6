// Debian has no static fmt, and the command must not need a shared one.
#define FMT_HEADER_ONLY
#include "base/formatted.h"

#include <fmt/format.h>

namespace reshard {

std::string formatted_from(fmt::string_view format, fmt::format_args arguments) {
  return fmt::vformat(format, arguments);
}

}  // namespace reshard
