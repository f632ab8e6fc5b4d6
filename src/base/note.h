// What a job tells its user about the choices that it made and the things that it left out.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "reshard/error.h"

namespace reshard {

class Note {
 public:
  Note(const char* text) : text_(text) {}
  /// `items` are the names that the text is about. They follow it after a colon.
  Note(std::string text, std::vector<std::string> items = {})
      : text_(std::move(text)), items_(std::move(items)) {}

  /// A note on something that the user asked for or would expect. Terminals do not show it.
  static Note routine(std::string text, std::vector<std::string> items = {});

  /// A note that tells of an error that does not stop the job. `lead` comes before its message.
  static Note of(const Error& error, const std::string& lead = "");
  bool is_routine() const { return is_routine_; }
  /// The text with every item, for JSON and for reports.
  std::string full() const;
  /// The text with the first few items, for a terminal.
  std::string brief() const;

 private:
  std::string text_;
  std::vector<std::string> items_;
  bool is_routine_ = false;
};

/// The full text of each note, without repetitions.
std::vector<std::string> full_texts(std::span<const Note> notes);

}  // namespace reshard
