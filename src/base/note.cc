#include "base/note.h"

#include "base/text.h"

namespace reshard {
namespace {

/// Appends ": " and the list. The text of an error with details already ends in a colon.
std::string with_list(std::string text, const std::string& list) {
  if (list.empty()) return text;
  if (text.ends_with(':')) text.pop_back();
  return text + ": " + list;
}

std::vector<std::string> texts_of(std::span<const Note> notes, bool are_warnings, Speller speller) {
  std::vector<std::string> texts;
  for (const Note& note : notes) {
    if ((note.level == Note::Level::kWarning) == are_warnings) texts.push_back(note.full(speller));
  }
  return texts;
}

}  // namespace

std::string Note::full(Speller speller) const {
  return with_list(text.spelled(speller), join(items, ", "));
}

std::string Note::brief(Speller speller) const {
  constexpr size_t kMostItems = 8;
  return with_list(text.spelled(speller), abridged(items, kMostItems));
}

void Notes::add(Note note) {
  if (texts_.insert(note.full()).second) notes_.push_back(std::move(note));
}

void Notes::add(const Notes& others) {
  for (const Note& note : others) add(note);
}

void Notes::add(Message text, std::vector<std::string> items) {
  add(Note{std::move(text), std::move(items)});
}

void Notes::list(Message text, std::vector<std::string> items) {
  if (!items.empty()) add(std::move(text), std::move(items));
}

void Notes::add_routine(Message text, std::vector<std::string> items) {
  add(Note{std::move(text), std::move(items), Note::Level::kRoutine});
}

void Notes::warn(Message text) { add(Note{std::move(text), {}, Note::Level::kWarning}); }

std::vector<std::string> warning_texts(std::span<const Note> notes, Speller speller) {
  return texts_of(notes, /*are_warnings=*/true, speller);
}

std::vector<std::string> note_texts(std::span<const Note> notes, Speller speller) {
  return texts_of(notes, /*are_warnings=*/false, speller);
}

Note note_of(const Error& error, const std::string& lead, Note::Level level) {
  const Error::Parts& parts = error.parts();
  Note note{lead + parts.message, error.details(), level};
  // Choices name options, which only the text can hold.
  if (!parts.details.empty() && !parts.details[0].options().empty()) {
    note.items.clear();
    for (const Message& choice : parts.details)
      note.text += (&choice == parts.details.data() ? " " : ", ") + choice;
  }
  if (!parts.hint.empty())
    note.text += note.items.empty() ? "; " + parts.hint : " (" + parts.hint + ")";
  return note;
}

}  // namespace reshard
