// Text for people that may name options. The options stay data until the text is shown, so the
// command can spell one as a flag, Python as a keyword, and C++ as a field.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "reshard/export.h"

namespace reshard {

/// An option of a job, and perhaps the value that a message suggests for it.
struct Option {
  using Value = std::variant<std::monostate, bool, int64_t, std::string, std::vector<std::string>,
                             std::pair<std::string, std::string>>;

  /// The option's keyword in Python, such as "like".
  std::string name;
  /// The option's field in C++, such as "ConvertOptions::like".
  std::string field{};
  Value value{};
};

/// Writes an option as the users of one interface type it.
using Speller = std::string (*)(const Option&);

/// The speller for C++, which writes an option as the field that sets it.
RESHARD_API std::string spell_as_field(const Option& option);

/// Text with options embedded in it. `spelled` turns it into a plain string.
class RESHARD_API Message {
 public:
  Message(const char* text = "");
  Message(std::string text);
  Message(Option option);
  // These are not inline, so that code which makes an error stays small.
  Message(const Message& other);
  Message(Message&& other) noexcept;
  Message& operator=(const Message& other);
  Message& operator=(Message&& other) noexcept;
  ~Message();

  Message& operator+=(const Message& other);
  friend Message operator+(Message left, const Message& right) { return left += right; }

  bool empty() const { return text_.empty() && options_.empty(); }
  std::vector<Option> options() const;
  std::string spelled(Speller speller = spell_as_field) const;

 private:
  std::string text_;
  /// Each option, with the position in the text at which it stands.
  std::vector<std::pair<size_t, Option>> options_;
};

/// What a job tells its user about a choice that it made, or about something that it left out.
struct RESHARD_API Note {
  enum class Level : uint8_t {
    kRoutine,  ///< The user would expect it, so only reports include the note.
    kNormal,   ///< A terminal shows the note too.
    kWarning,  ///< The user may be surprised. A doubtful result is an error, never a warning.
  };

  Message text;
  /// The names that the text is about. They follow it after a colon.
  std::vector<std::string> items{};
  Level level = Level::kNormal;

  /// The text with every item, for JSON and for reports.
  std::string full(Speller speller = spell_as_field) const;
  /// The text with the first few items, for a terminal.
  std::string brief(Speller speller = spell_as_field) const;
};

}  // namespace reshard
