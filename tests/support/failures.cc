#include "support/failures.h"

#include <bit>

#include "base/text.h"

namespace reshard {
namespace {

bool is_refused(const Action& action) {
  try {
    action();
    return false;
  } catch (const Error&) {
    return true;
  } catch (const Malformed&) {
    return true;
  } catch (const std::exception& other) {
    ADD_FAILURE() << "neither an Error nor Malformed: " << other.what();
    return true;
  }
}

}  // namespace

testing::AssertionResult fails(ErrorKind kind, std::string_view words, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return testing::AssertionResult(error.kind() == kind && contains(error.what(), words))
           << "an error of kind " << static_cast<int>(error.kind()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

testing::AssertionResult is_malformed(std::string_view words, const Action& action) {
  try {
    action();
  } catch (const Malformed& problem) {
    return testing::AssertionResult(contains(problem.what(), words)) << problem.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

void expect_truncations_refused(const std::string& bytes,
                                const std::function<void(const std::string&)>& read) {
  for (size_t size = 0; size < bytes.size(); ++size) {
    ASSERT_TRUE(is_refused([&] { read(bytes.substr(0, size)); })) << size << " bytes were taken";
  }
}

void try_changed_bytes(const std::string& bytes, Changes changes,
                       const std::function<void(const std::string&)>& read) {
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string changed = bytes;
    for (unsigned value = 0; value <= UINT8_MAX; ++value) {
      const unsigned flipped = value ^ static_cast<uint8_t>(bytes[at]);
      const bool is_telling = std::has_single_bit(flipped) || value == 0 || value == UINT8_MAX;
      if (flipped == 0 || (changes != Changes::kEveryValue && !is_telling)) continue;
      changed[at] = static_cast<char>(value);
      is_refused([&] { read(changed); });
      ASSERT_FALSE(testing::Test::HasFailure()) << "with byte " << at << " set to " << value;
    }
  }
}

}  // namespace reshard
