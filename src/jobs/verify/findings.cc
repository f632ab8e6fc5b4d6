#include "jobs/verify/findings.h"

#include <algorithm>

#include "base/text.h"

namespace reshard {
namespace {

using Kind = Problem::Kind;

Kind kind_of(const Error& error) {
  if (error.kind() == ErrorKind::kNotFound) return Kind::kMissing;
  if (error.kind() == ErrorKind::kSystem) return Kind::kUnreadable;
  if (error.cause() == Cause::kChecksum) return Kind::kChecksum;
  return error.cause() == Cause::kMixedSaves ? Kind::kMixed : Kind::kDamaged;
}

bool are_of_one_fault(const Problem& left, const Problem& right) {
  return left.kind == right.kind && left.tensor.empty() && right.error.details().empty() &&
         !left.error.file().empty() && left.error.file() == right.error.file();
}

}  // namespace

void Findings::add(const Error& error) {
  if (error.cause() == Cause::kMastersDiffer) {
    // Megatron's reader relies on the master weights, and so finds this before the value checks.
    add(Kind::kMaster, error.with_hint(""));
  } else if (error.kind() == ErrorKind::kAmbiguous || error.kind() == ErrorKind::kUnsupported) {
    // A hint to leave something out is dropped, since that would not get it checked.
    const std::vector<Option> options = error.parts().hint.options();
    const bool has_hint = error.cause() != Cause::kUnreadableTensor &&
                          (options.empty() || options[0].name != option::kOptimizer.name);
    skip(note_of(has_hint ? error : error.with_hint("")));
  } else {
    add(kind_of(error), error);
  }
}

void Findings::skip(Note what) {
  what.level = Note::Level::kNormal;
  if (seen_.insert(what.full(speller_)).second) verdict_.unchecked.push_back(std::move(what));
}

void Findings::add(Kind kind, Error error, std::string tensor) {
  error = error.spelled(speller_);
  if (seen_.insert(error.message() + join(error.details(), "\n")).second)
    verdict_.problems.push_back({kind, std::move(error), std::move(tensor)});
}

bool Findings::has_one_naming(Kind kind, std::span<const std::string> files) const {
  return std::ranges::any_of(verdict_.problems, [&](const Problem& problem) {
    return problem.kind == kind && std::ranges::all_of(files, [&](const std::string& file) {
             return contains(problem.error.message(), file) ||
                    std::ranges::count(problem.error.details(), file) > 0;
           });
  });
}

void Findings::gather_from(const ProcessGroup& processes) {
  if (processes.is_alone()) return;
  Packet own;
  own.put_number(std::exchange(verdict_.checked_bytes, 0));
  own.put_number(std::exchange(verdict_.unchecked_bytes, 0));
  own.put_texts(note_texts(verdict_.unchecked, speller_))
      .put_texts(note_texts(notes_.all(), speller_));
  for (const auto& [kind, error, tensor] : verdict_.problems)
    own.put_number(static_cast<int64_t>(kind)).put_error(error).put_text(tensor);

  for (Packet& one : processes.exchange("the findings", own)) {
    verdict_.checked_bytes += one.take_number();
    verdict_.unchecked_bytes += one.take_number();
    for (std::string& what : one.take_texts()) skip(std::move(what));
    for (std::string& text : one.take_texts()) note(std::move(text));
    while (one.has_more()) {
      Problem problem{static_cast<Kind>(one.take_number()), one.take_error(), one.take_text()};
      add(problem.kind, std::move(problem.error), std::move(problem.tensor));
    }
  }
}

void Findings::finish() {
  std::vector<Problem> all = std::exchange(verdict_.problems, {});
  std::ranges::stable_sort(all, [](const Problem& left, const Problem& right) {
    return left.kind != right.kind ? left.kind < right.kind
                                   : natural_less(left.error.message(), right.error.message());
  });
  for (auto next = all.begin(); next != all.end();) {
    Problem& first = verdict_.problems.emplace_back(std::move(*next++));
    std::vector<std::string> details = first.error.details();
    for (; next != all.end() && are_of_one_fault(first, *next); ++next)
      details.push_back(next->error.message());
    first.error = first.error.with_details(details);
  }
  std::ranges::sort(verdict_.unchecked, natural_less, [](const Note& note) { return note.full(); });
  for (const Note& note : notes_) {
    if (seen_.insert(note.full(speller_)).second) verdict_.notes.push_back(note);
  }
}

}  // namespace reshard
