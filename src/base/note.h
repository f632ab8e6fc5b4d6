// Collects the notes of a job.
#pragma once

#include <set>

#include "base/error.h"

namespace reshard {

/// A list of notes that drops duplicates.
class Notes {
 public:
  void add(Note note);
  void add(const Notes& others);
  void add(Message text, std::vector<std::string> items = {});
  /// Adds a note that lists `items`, unless there are none.
  void list(Message text, std::vector<std::string> items);
  void add_routine(Message text, std::vector<std::string> items = {});
  void warn(Message text);

  auto begin() const { return notes_.begin(); }
  auto end() const { return notes_.end(); }
  const std::vector<Note>& all() const { return notes_; }
  bool contains(const Note& note) const { return texts_.contains(note.full()); }

 private:
  std::vector<Note> notes_;
  std::set<std::string> texts_;
};

/// These give the full texts of the warnings, and of the notes that are not warnings.
std::vector<std::string> warning_texts(std::span<const Note> notes, Speller speller);
std::vector<std::string> note_texts(std::span<const Note> notes, Speller speller);

/// Turns an error that does not stop the job into a note. `lead` comes before its message.
Note note_of(const Error& error, const std::string& lead = "",
             Note::Level level = Note::Level::kNormal);

}  // namespace reshard
