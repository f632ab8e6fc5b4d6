// Collects the notes of a job.
#pragma once

#include <set>
#include <span>

#include "base/error.h"

namespace reshard {

/// A list in which each note stands once, however often it is made.
class Notes {
 public:
  void add(Note note);
  void add(const Notes& others);
  void add(Message text, std::vector<std::string> items = {});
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

/// The full texts of the warnings, and those of all other notes.
std::vector<std::string> warning_texts(std::span<const Note> notes, Speller speller);
std::vector<std::string> note_texts(std::span<const Note> notes, Speller speller);

/// A note that tells of an error that does not stop the job. `lead` comes before its message.
Note note_of(const Error& error, const std::string& lead = "",
             Note::Level level = Note::Level::kNormal);

}  // namespace reshard
