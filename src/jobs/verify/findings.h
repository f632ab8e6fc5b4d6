// Collects what `verify` finds. Several checks may meet the same fault, but it is listed once.
#pragma once

#include "jobs/verify/verify.h"

namespace reshard {

class Findings {
 public:
  /// Findings go to other ranks as text, for which `speller` spells their options.
  Findings(Verdict& verdict, Speller speller) : verdict_(verdict), speller_(speller) {}

  /// Lists an error as a problem if the files are at fault. If they are only ambiguous or
  /// unsupported, it is listed as not checked.
  void add(const Error& error);
  void add(Problem::Kind kind, Error error, std::string tensor = "");
  /// Lists something as not checked.
  void skip(Note what);
  void skip(Message what) { skip(Note{std::move(what)}); }
  void note(Message text) { notes_.add(std::move(text)); }
  void note(Note note) { notes_.add(std::move(note)); }
  /// Whether one problem of this kind already names all of `files`.
  bool has_one_naming(Problem::Kind kind, std::span<const std::string> files) const;

  /// Adds what the other ranks have found, and their counts of bytes.
  void gather_from(const ProcessGroup& processes);

  /// Sorts the problems, and merges those about the records of one file into one.
  void finish();

 private:
  Verdict& verdict_;
  Speller speller_;
  Notes notes_;
  std::set<std::string> seen_;
};

}  // namespace reshard
