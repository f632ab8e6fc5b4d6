// Short ways to make an Error, and to give a parser's complaints the name of their file.
#pragma once

#include "base/message.h"
#include "base/vectors.h"
#include "reshard/error.h"

namespace reshard {

/// Makes an error of `text`. If `format` starts with "{}: ", then `first` is recorded as the file
/// at fault. It may go on with ": " and a place in the file, which is left out.
Error make_error(ErrorKind kind, Message text, fmt::string_view format, fmt::format_args first);

/// Formats an error of one kind, as in `throw damaged("{}: it is empty", path)`.
template <ErrorKind kKind>
struct ErrorMaker {
  [[nodiscard]] Error operator()(const char* text) const { return {kKind, text}; }

  template <typename First, typename... Rest>
  [[nodiscard]] Error operator()(MessageFormat<First, Rest...> format, const First& first,
                                 const Rest&... rest) const {
    Message text = message<First, Rest...>(format, first, rest...);
    if constexpr (NamesOptions<First>) {
      return {kKind, std::move(text)};
    } else {
      return make_error(kKind, std::move(text), format_text(format), fmt::make_format_args(first));
    }
  }
};

inline constexpr ErrorMaker<ErrorKind::kUsage> usage_error;
inline constexpr ErrorMaker<ErrorKind::kNotFound> not_found;
inline constexpr ErrorMaker<ErrorKind::kDamaged> damaged;
inline constexpr ErrorMaker<ErrorKind::kUnsupported> unsupported;
inline constexpr ErrorMaker<ErrorKind::kAmbiguous> ambiguous;
inline constexpr ErrorMaker<ErrorKind::kExists> already_exists;
inline constexpr ErrorMaker<ErrorKind::kSystem> system_failure;

/// Thrown by code that sees bad data but does not know where they came from. `reading` adds that.
class Malformed : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Malformed(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(formatted(format, std::forward<Args>(args)...)) {}
  Malformed(Cause cause, const std::string& text) : std::runtime_error(text), cause_(cause) {}

  /// Turns this into an Error that reports damage to `file`.
  Error in(std::string_view file) const;

 private:
  Cause cause_ = Cause::kOther;
};

/// Runs `parse`, and reports whatever is Malformed in it as damage to `where`.
template <typename Where, typename Parse>
decltype(auto) reading(const Where& where, const Parse& parse) {
  try {
    return parse();
  } catch (const Malformed& problem) {
    throw problem.in(formatted("{}", where));
  }
}

/// The hint for a cause that always has the same one. It is empty for the other causes.
Message hint_for(Cause cause);

}  // namespace reshard
