#pragma once

#include <fmt/core.h>

#include <string>

namespace reshard {

std::string formatted_from(fmt::string_view format, fmt::format_args arguments);

template <typename Format>
fmt::string_view format_text(const Format& format) {
#if FMT_VERSION >= 100100
  return format.get();
#else
  return format;
#endif
}

/// Works like fmt::format, but fmt's engine is compiled once and not in every file.
template <typename... Args>
std::string formatted(fmt::format_string<Args...> format, Args&&... args) {
  return formatted_from(format_text(format), fmt::make_format_args(args...));
}

}  // namespace reshard
