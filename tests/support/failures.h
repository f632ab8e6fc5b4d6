#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "base/error.h"

namespace reshard {

using Action = std::function<void()>;

/// Whether `action` throws an Error of this kind whose text has `words` in it.
testing::AssertionResult fails(ErrorKind kind, std::string_view words, const Action& action);
testing::AssertionResult is_malformed(std::string_view words, const Action& action);

/// Gives `read` every truncation of `bytes`, and expects an Error or Malformed for each.
void expect_truncations_refused(const std::string& bytes,
                                const std::function<void(const std::string&)>& read);

enum class Changes : uint8_t {
  kEveryValue,
  /// Each bit flipped, and the byte cleared and set: for readers that take longer.
  kBitsAndExtremes,
};

/// Gives `read` copies of `bytes` with one byte changed, at every position. It may return, or throw
/// an Error or Malformed; anything else fails the test.
void try_changed_bytes(const std::string& bytes, Changes changes,
                       const std::function<void(const std::string&)>& read);

}  // namespace reshard
