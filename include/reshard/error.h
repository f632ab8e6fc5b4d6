#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "reshard/message.h"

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

/// What went wrong, for the faults that a program may want to tell apart within one kind.
enum class Cause : uint8_t {
  kOther,
  kChecksum,             ///< Some bytes do not have the CRC that their file records.
  kInterruptedSave,      ///< A file is cut short or missing, as after a killed save or copy.
  kMixedSaves,           ///< The files do not belong to one save.
  kDanglingPointer,      ///< A file such as `latest` names a checkpoint that is not there.
  kMastersDiffer,        ///< The master weights do not round to the model's weights.
  kUnknownCompression,   ///< A record of a zip is compressed with something other than deflate.
  kUnreadableTensor,     ///< One tensor cannot be carried, but the others can.
  kUnreadableOptimizer,  ///< The optimizer's state cannot be read, but the weights can.
  kNoWeights,            ///< The checkpoint has no weights, but may hold an optimizer.
};

/// The exception for every failure of the library. `what()` is the whole text, escaped so that it
/// is safe to print on a terminal. The other accessors give the parts of that text, unescaped.
class RESHARD_API Error : public std::exception {
 public:
  /// The contents of an error, in which options are still data and not yet text.
  struct Parts {
    ErrorKind kind = ErrorKind::kUsage;
    Message message;
    /// The file or the folder that is at fault. Empty if the error is not about one.
    std::string file{};
    /// The name of the tensor that is at fault. Empty if the error is not about one.
    std::string tensor{};
    Cause cause = Cause::kOther;
    /// A list that follows the message, such as every missing file.
    std::vector<Message> details{};
    /// The next step for the user.
    Message hint{};
  };

  Error(ErrorKind kind, Message message);
  explicit Error(Parts parts, Speller speller = spell_as_field);

  /// Each `with_` function returns a copy of the error with one part replaced.
  [[nodiscard]] Error with_hint(Message hint) const;
  [[nodiscard]] Error with_details(const std::vector<std::string>& details) const;
  /// Sets details that name options, of which the user is to pick one.
  [[nodiscard]] Error with_choices(std::vector<Message> choices) const;
  [[nodiscard]] Error with_tensor(std::string name) const;
  /// Sets the cause, and replaces the hint with the usual one for that cause, or with none.
  [[nodiscard]] Error with_cause(Cause cause) const;
  /// A copy of the error whose text spells options as `speller` does.
  [[nodiscard]] Error spelled(Speller speller) const { return Error(parts(), speller); }

  const Parts& parts() const;
  ErrorKind kind() const { return parts().kind; }
  Cause cause() const { return parts().cause; }
  const std::string& file() const { return parts().file; }
  const std::string& tensor() const { return parts().tensor; }
  /// The options that the error names, in the order of its text. Those in the hint would fix it.
  std::vector<Option> options() const;

  const std::string& message() const;
  const std::vector<std::string>& details() const;
  const std::string& hint() const;
  const char* what() const noexcept override;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace reshard
