#include "jobs/report_json.h"

#include <algorithm>
#include <cmath>

#include "base/location.h"
#include "base/note.h"
#include "containers/json.h"

namespace reshard {
namespace {

Value text_or_null(Arena& arena, std::string_view text) {
  return text.empty() ? Value() : arena.string(text);
}

Value maybe(Arena& arena, std::optional<int64_t> number) {
  return number ? arena.integer(*number) : Value();
}

Value amount(Arena& arena, const Inspection::Amount& amount) {
  return arena.dict({{"tensors", arena.integer(amount.tensors)},
                     {"elements", arena.integer(amount.elements)},
                     {"bytes", arena.integer(amount.size_bytes)}});
}

Value parts(Arena& arena, const Inspection& inspection) {
  const Value all = arena.dict();
  for (const Inspection::PartSummary& part : inspection.parts) {
    const Value dtypes = arena.dict();
    for (const auto& [dtype, share] : part.by_dtype)
      arena.insert(dtypes, name_of(dtype), amount(arena, share));
    arena.insert(all, name_of(part.part), arena.with(amount(arena, part.total), "dtypes", dtypes));
  }
  return all;
}

Value tensors(Arena& arena, const Inspection& inspection, Speller speller) {
  const Value all = arena.list();
  for (const Inspection::PartSummary& part : inspection.parts) {
    for (const Inspection::ListedTensor& one : part.tensors) {
      arena.append(
          all, arena.dict({
                   {"part", arena.string(name_of(part.part))},
                   {"name", arena.string(one.name)},
                   {"dtype", arena.string(name_of(one.dtype))},
                   {"shape", arena.integers(one.shape)},
                   {"bytes", arena.integer(one.size_bytes)},
                   {"tied_to", text_or_null(arena, one.tied_to)},
                   {"problem",
                    one.problem ? arena.string(one.problem->spelled(speller).message()) : Value()},
               }));
    }
  }
  return all;
}

Value map_of(Arena& arena, const RankMap& map) {
  const auto rows = mapped(map.rows, [&](const RankMap::Row& row) {
    return arena.dict({{"first", arena.string(row.first)},
                       {"last", arena.string(row.last)},
                       {"tensors", arena.integer(row.tensors)},
                       {"bytes", arena.integer(row.size_bytes)},
                       {"bytes_in_files", arena.integers(row.bytes_in_files)}});
  });
  return arena.dict({{"files", arena.strings(map.files)}, {"rows", arena.list(rows)}});
}

/// Strict JSON parsers accept neither Infinity nor NaN.
Value finite_or_null(Arena& arena, double number) {
  return std::isfinite(number) ? arena.real(number) : Value();
}

Value fields_of(Arena& arena, std::string_view kind, const Error& error) {
  constexpr std::array kCauses{"",
                               "checksum",
                               "interrupted_save",
                               "mixed_saves",
                               "dangling_pointer",
                               "masters_differ",
                               "unknown_compression",
                               "unreadable_tensor",
                               "unreadable_optimizer",
                               "no_weights"};
  std::vector<std::string> options;
  for (const Option& option : error.options()) {
    if (std::ranges::count(options, option.name) == 0) options.emplace_back(option.name);
  }
  return arena.dict({{"kind", arena.string(kind)},
                     {"message", arena.string(error.message())},
                     {"details", arena.strings(error.details())},
                     {"hint", text_or_null(arena, error.hint())},
                     {"cause", text_or_null(arena, kCauses.at(static_cast<size_t>(error.cause())))},
                     {"file", text_or_null(arena, error.file())},
                     {"tensor", text_or_null(arena, error.tensor())},
                     {"options", arena.strings(options)}});
}

Value digests_of(Arena& arena, std::span<const PartDigest> digests) {
  const Value all = arena.dict();
  for (const PartDigest& part : digests) {
    const Value tensors = arena.dict();
    for (const auto& [name, digest] : part.tensors)
      arena.insert(tensors, name, arena.string(digest));
    arena.insert(all, name_of(part.part),
                 arena.dict({{"digest", arena.string(part.digest)}, {"tensors", tensors}}));
  }
  return all;
}

Value fields_of(Arena& arena, const Mismatch& mismatch) {
  constexpr std::array kKinds{"only_in_a", "only_in_b", "shape", "dtype", "values", "setting"};
  const auto type_of = [&](const std::optional<TensorInfo>& tensor) {
    return tensor ? arena.dict({{"dtype", arena.string(name_of(tensor->dtype))},
                                {"shape", arena.integers(tensor->shape)}})
                  : Value();
  };
  return arena.dict({
      {"kind", arena.string(kKinds.at(static_cast<size_t>(mismatch.kind)))},
      {"part", arena.string(name_of(mismatch.part))},
      {"name", arena.string(mismatch.name)},
      {"message", arena.string(mismatch.message)},
      {"a", type_of(mismatch.tensors[0])},
      {"b", type_of(mismatch.tensors[1])},
      {"count", maybe(arena, mismatch.count)},
      {"largest_error", mismatch.count ? finite_or_null(arena, mismatch.largest_error) : Value()},
      {"index", mismatch.count > 0 ? arena.integers(mismatch.index) : Value()},
  });
}

Value fields_of(Arena& arena, const Verdict& verdict, Speller speller) {
  const Value problems = arena.list();
  for (const auto& [kind, error, tensor] : verdict.problems) {
    arena.append(problems, fields_of(arena, name_of(kind),
                                     tensor.empty() ? error.spelled(speller)
                                                    : error.with_tensor(tensor).spelled(speller)));
  }
  return arena.dict({
      {"ok", Arena::boolean(verdict.problems.empty())},
      {"path", arena.string(verdict.path)},
      {"format", text_or_null(arena, verdict.format)},
      {"quick", Arena::boolean(verdict.is_quick)},
      {"files", arena.integer(verdict.files)},
      {"tensors", arena.integer(verdict.tensors)},
      {"checked_bytes", arena.integer(verdict.checked_bytes)},
      {"unchecked_bytes", arena.integer(verdict.unchecked_bytes)},
      {"problems", problems},
      {"unchecked", arena.strings(note_texts(verdict.unchecked, speller))},
      {"notes", arena.strings(note_texts(verdict.notes, speller))},
  });
}

Value fields_of(Arena& arena, const Comparison& comparison, Speller speller) {
  const auto part_name = [&](Part part) { return arena.string(name_of(part)); };
  const auto difference = [&](const Mismatch& one) { return fields_of(arena, one); };
  return arena.dict({
      {"equal", Arena::boolean(comparison.mismatches.empty())},
      {"a", arena.string(comparison.paths[0])},
      {"b", arena.string(comparison.paths[1])},
      {"parts", arena.list(mapped(comparison.parts, part_name))},
      {"tensors", arena.integer(comparison.tensors)},
      {"largest_error", finite_or_null(arena, comparison.largest_error)},
      {"differences", arena.list(mapped(comparison.mismatches, difference))},
      {"notes", arena.strings(note_texts(comparison.notes, speller))},
      {"warnings", arena.strings(warning_texts(comparison.notes, speller))},
  });
}

Value fields_of(Arena& arena, const JobReport& report, Speller /*speller*/) {
  const auto path = [&](const Path& one) { return arena.string(one.string()); };
  const auto file = [&](const JobReport::File& one) {
    return arena.dict({{"path", path(one.path)}, {"bytes", arena.integer(one.size_bytes)}});
  };
  return arena.dict({
      {"source", path(report.source)},
      {"source_format", arena.string(report.source_format)},
      {"dry_run", Arena::boolean(report.is_dry_run)},
      {"files", arena.list(mapped(report.files, file))},
      {"tensors", arena.integer(report.tensors)},
      {"bytes", arena.integer(report.size_bytes)},
      {"checked_bytes", arena.integer(report.checked_bytes)},
      {"unchecked_bytes", arena.integer(report.unchecked_bytes)},
      {"verified", Arena::boolean(report.is_verified)},
      {"kept_files", arena.integer(report.kept_files)},
      {"removed", arena.list(mapped(report.removed, path))},
      {"overflows", arena.dict()},
      {"notes", arena.strings(report.notes)},
      {"warnings", arena.strings(report.warnings)},
      {"seconds", arena.real(report.seconds)},
  });
}

Value fields_of(Arena& arena, const Inspection& inspection, Speller speller) {
  const Value root = arena.dict({
      {"path", arena.string(inspection.path)},
      {"format", arena.string(inspection.format)},
      {"architecture", text_or_null(arena, inspection.architecture)},
      {"ranks", arena.integer(inspection.ranks)},
      {"degrees", arena.dict({{"dp", maybe(arena, inspection.degrees.dp)},
                              {"tp", maybe(arena, inspection.degrees.tp)},
                              {"pp", maybe(arena, inspection.degrees.pp)},
                              {"ep", maybe(arena, inspection.degrees.ep)}})},
      {"step", maybe(arena, inspection.step)},
      {"parameters", arena.integer(inspection.parameters)},
      {"parts", parts(arena, inspection)},
      {"extras", arena.strings(inspection.extra_keys)},
      {"files", arena.strings(inspection.files)},
      {"side_files", arena.strings(inspection.side_files)},
      {"notes", arena.strings(note_texts(inspection.notes, speller))},
  });
  const Value globals = arena.dict();
  for (const auto& [name, file] : inspection.unknown_globals)
    arena.insert(globals, name, arena.string(file));
  arena.insert(root, "unknown_globals", globals);
  if (!inspection.digests.empty())
    arena.insert(root, "digests", digests_of(arena, inspection.digests));
  const Value maps = arena.dict();
  for (const Inspection::PartSummary& part : inspection.parts) {
    if (part.map) arena.insert(maps, name_of(part.part), map_of(arena, *part.map));
  }
  if (!maps.pairs().empty()) arena.insert(root, "map", maps);
  if (!inspection.rules.empty()) arena.insert(root, "rules", arena.string(inspection.rules));
  return root;
}

}  // namespace

std::string_view name_of(Problem::Kind kind) {
  constexpr std::array kNames{"missing",  "surplus",  "unreadable", "damaged",   "mixed",
                              "checksum", "replicas", "master",     "not_finite"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string to_json(const Result& result, Speller speller, bool with_tensors) {
  Arena arena;
  const Value root =
      std::visit([&](const auto& one) { return fields_of(arena, one, speller); }, result);
  if (with_tensors)
    arena.insert(root, "tensors", tensors(arena, std::get<Inspection>(result), speller));
  return to_json(root, JsonStyle::kIndented);
}

std::string to_json(const Error& error) {
  constexpr std::array kKinds{"usage",     "not_found", "damaged", "unsupported",
                              "ambiguous", "exists",    "system",  "cancelled"};
  Arena arena;
  const Value fields = fields_of(arena, kKinds.at(static_cast<size_t>(error.kind())), error);
  return to_json(arena.dict({{"error", fields}}), JsonStyle::kIndented);
}

}  // namespace reshard
