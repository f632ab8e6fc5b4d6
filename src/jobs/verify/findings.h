// Collects what `verify` finds. The same fault may be met on several ways, and is listed once.
#pragma once

#include <set>

#include "jobs/verify/verify.h"

namespace reshard {

class Findings {
 public:
  explicit Findings(Verdict& verdict) : verdict_(verdict) {}

  /// A fault of the files is a problem; what they only leave open is listed as unchecked.
  void add(const Error& error);
  void add(Problem::Kind kind, Error error, std::string tensor = "");
  void skip(Note what);
  void note(Note note) { verdict_.notes.push_back(std::move(note)); }
  /// Whether one problem of this kind already names all of these.
  bool has_one_naming(Problem::Kind kind, std::span<const std::string> files) const;

  /// Adds what the other ranks have found, and their counts of bytes.
  void pool(const ProcessGroup& processes);

  /// Orders the problems, and makes one of all the damaged records in a file.
  void finish();

 private:
  Verdict& verdict_;
  std::set<std::string> seen_;
};

}  // namespace reshard
