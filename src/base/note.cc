#include "base/note.h"

#include <unordered_set>

#include "base/text.h"

namespace reshard {

Note Note::routine(std::string text, std::vector<std::string> items) {
  Note note(std::move(text), std::move(items));
  note.is_routine_ = true;
  return note;
}

Note Note::of(const Error& error, const std::string& lead) {
  std::string text = lead + error.message();
  if (text.ends_with(':')) text.pop_back();
  if (!error.hint().empty())
    text += error.details().empty() ? "; " + error.hint() : " (" + error.hint() + ")";
  return {std::move(text), error.details()};
}

std::string Note::full() const {
  return items_.empty() ? text_ : text_ + ": " + join(items_, ", ");
}

std::string Note::brief() const {
  constexpr size_t kMostItems = 8;
  return items_.empty() ? text_ : text_ + ": " + abridged(items_, kMostItems);
}

std::vector<std::string> full_texts(std::span<const Note> notes) {
  std::vector<std::string> texts;
  std::unordered_set<std::string> seen;
  for (const Note& note : notes) {
    if (std::string text = note.full(); seen.insert(text).second) texts.push_back(std::move(text));
  }
  return texts;
}

}  // namespace reshard
