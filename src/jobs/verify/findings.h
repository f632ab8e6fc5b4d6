// Collects what `verify` finds. The same fault may be met on several ways, and is listed once.
#pragma once

#include <set>

#include "engine/ranks/process_group.h"
#include "jobs/verify/verify.h"

namespace reshard {

class Findings {
 public:
  /// Findings go to other ranks as text, for which `speller` spells their options.
  Findings(Verdict& verdict, Speller speller) : verdict_(verdict), speller_(speller) {}

  /// A fault of the files is a problem; what they only leave open is listed as unchecked.
  void add(const Error& error);
  void add(Problem::Kind kind, Error error, std::string tensor = "");
  /// Lists something as not checked.
  void skip(Note what);
  void skip(Message what) { skip(Note{std::move(what)}); }
  void note(Message text) { notes_.add(std::move(text)); }
  void note(Note note) { notes_.add(std::move(note)); }
  /// Whether one problem of this kind already names all of these.
  bool has_one_naming(Problem::Kind kind, std::span<const std::string> files) const;

  /// Adds what the other ranks have found, and their counts of bytes.
  void gather_from(const ProcessGroup& processes);

  /// Orders the problems, and makes one of all the damaged records in a file.
  void finish();

 private:
  Verdict& verdict_;
  Speller speller_;
  Notes notes_;
  std::set<std::string> seen_;
};

}  // namespace reshard
