// Short ways to make an Error, and to give a parser's complaints the name of their file.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "base/formatted.h"
#include "reshard/error.h"

namespace reshard {

template <ErrorKind kKind>
struct ErrorMaker {
  template <typename... Args>
  [[nodiscard]] Error operator()(fmt::format_string<Args...> format, Args&&... args) const {
    return {kKind, formatted(format, std::forward<Args>(args)...)};
  }
};

inline constexpr ErrorMaker<ErrorKind::kUsage> usage_error;
inline constexpr ErrorMaker<ErrorKind::kNotFound> not_found;
inline constexpr ErrorMaker<ErrorKind::kDamaged> damaged;
inline constexpr ErrorMaker<ErrorKind::kUnsupported> unsupported;
inline constexpr ErrorMaker<ErrorKind::kAmbiguous> ambiguous;
inline constexpr ErrorMaker<ErrorKind::kExists> already_exists;

/// Thrown by code that sees bad data but does not know where they came from. `reading` adds that.
class Malformed : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Malformed(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(formatted(format, std::forward<Args>(args)...)) {}
};

/// Runs `parse`, and reports whatever is Malformed in it as damage to `where`.
template <typename Parse>
decltype(auto) reading(std::string_view where, const Parse& parse) {
  try {
    return parse();
  } catch (const Malformed& problem) {
    throw damaged("{}: {}", where, problem.what());
  }
}

inline constexpr const char* kInterruptedHint = "the save or the copy may have been interrupted";
inline constexpr const char* kMixedHint = "the folder may mix files of different saves";

}  // namespace reshard
