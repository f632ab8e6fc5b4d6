// Every option of every verb. The command line, its completions, and Python's keywords and their
// stubs are all made from this table.
#pragma once

#include "options/request.h"

namespace reshard {

/// What an option takes, and where that goes. Values arrive as text from every interface.
struct OptionValue {
  /// kTexts, kDTypes and kRenamings may be given many times. A flag's text is "true" or "false".
  enum class Type : uint8_t {
    kFlag,
    kCount,
    kCounts,
    kNumber,
    kNumbers,
    kSize,
    kText,
    kTexts,
    kPath,
    kChoice,
    kDType,
    kDTypes,
    kRenamings
  };

  Type type = Type::kText;
  /// What stands for the value in a help text, such as "FILE".
  std::string placeholder;
  /// What the text must be, in the words of the error for a wrong one: "a number from 1".
  std::string form;
  /// Stores the value in a request. Returns false if the text does not have that form.
  std::function<bool(Request&, const std::string&)> set;
  /// The usual values. For kChoice there are no others.
  std::vector<std::string> choices;
  /// A flag's default. Unset if the default depends on the checkpoint.
  std::optional<bool> usual_flag;
};

struct OptionRow {
  /// The keyword in Python. The command's flag has dashes for its underscores.
  std::string name;
  /// A bit for each Verb that takes it.
  unsigned verbs = 0;
  OptionValue value;
  std::string help;
  /// The command's flags, if they do not follow from the name. A '!' marks one that means false.
  std::string own_flags;

  std::vector<std::string> flags() const;
  /// Throws if the text is no value for this option.
  void set(Request& request, const std::string& text) const;
};

std::vector<OptionRow> options_of(Verb verb);

}  // namespace reshard
