#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "reshard/export.h"

namespace reshard {

enum class ErrorKind : uint8_t {
  kUsage,        ///< The options make no sense, alone or for this checkpoint.
  kNotFound,     ///< A file or a part that is needed is not there.
  kDamaged,      ///< The files are cut short, mixed, inconsistent or fail a checksum.
  kUnsupported,  ///< The files are sound, but hold something that cannot be read or written.
  kAmbiguous,    ///< The files do not determine the result; an option does.
  kExists,       ///< The output would replace or hide something.
  kSystem,       ///< A system call failed.
  kCancelled,    ///< The caller stopped the job.
};

/// Every failure of the library. `what()` is the whole text, safe to print on a terminal; the
/// accessors give its parts as they are.
class RESHARD_API Error : public std::exception {
 public:
  Error(ErrorKind kind, std::string message);

  /// Adds the next step for the user.
  [[nodiscard]] Error with_hint(std::string hint) const;
  /// Adds a list to the message, such as every missing file.
  [[nodiscard]] Error with_details(std::vector<std::string> details) const;

  ErrorKind kind() const { return kind_; }
  const std::string& message() const { return message_; }
  const std::vector<std::string>& details() const { return details_; }
  const std::string& hint() const { return hint_; }
  const char* what() const noexcept override { return text_.c_str(); }

 private:
  void compose_text();

  ErrorKind kind_;
  std::string message_;
  std::vector<std::string> details_;
  std::string hint_;
  std::string text_;
};

}  // namespace reshard
