#include "jobs/report_json.h"

#include <array>

#include "containers/json.h"

namespace reshard {
namespace {

Value maybe(Arena& arena, std::optional<int64_t> number) {
  return number ? arena.integer(*number) : Value();
}

Value paths(Arena& arena, std::span<const fs::path> all) {
  const Value list = arena.list();
  for (const fs::path& path : all) arena.append(list, arena.string(path.native()));
  return list;
}

Value amount(Arena& arena, const Inspection::Amount& amount) {
  return arena.dict({{"tensors", arena.integer(amount.tensors)},
                     {"elements", arena.integer(amount.elements)},
                     {"bytes", arena.integer(amount.size_bytes)}});
}

Value parts(Arena& arena, const Inspection& inspection) {
  const Value all = arena.dict();
  for (const Inspection::Part& part : inspection.parts) {
    const Value dtypes = arena.dict();
    for (const auto& [dtype, share] : part.by_dtype)
      arena.insert(dtypes, name_of(dtype), amount(arena, share));
    arena.insert(all, part.name, arena.with(amount(arena, part.total), "dtypes", dtypes));
  }
  return all;
}

Value tensors(Arena& arena, const Inspection& inspection) {
  const Value all = arena.list();
  for (const Inspection::Part& part : inspection.parts) {
    for (const auto& [named, tied_to] : part.tensors) {
      const Error* problem = named.tensor.problem();
      arena.append(all,
                   arena.dict({
                       {"part", arena.string(part.name)},
                       {"name", arena.string(named.name)},
                       {"dtype", arena.string(name_of(named.tensor.dtype()))},
                       {"shape", arena.integers(named.tensor.shape())},
                       {"bytes", arena.integer(named.tensor.size_bytes())},
                       {"tied_to", tied_to.empty() ? Value() : arena.string(tied_to)},
                       {"problem", problem == nullptr ? Value() : arena.string(problem->message())},
                   }));
    }
  }
  return all;
}

Value map_of(Arena& arena, const RankMap& map) {
  const Value rows = arena.list();
  for (const RankMap::Row& row : map.rows) {
    arena.append(rows, arena.dict({{"first", arena.string(row.first)},
                                   {"last", arena.string(row.last)},
                                   {"tensors", arena.integer(row.tensors)},
                                   {"bytes", arena.integer(row.size_bytes)},
                                   {"bytes_in_files", arena.integers(row.bytes_in_files)}}));
  }
  return arena.dict({{"files", arena.strings(map.files)}, {"rows", rows}});
}

}  // namespace

std::string to_json(const JobReport& report) {
  Arena arena;
  const Value files = arena.list();
  for (const auto& [path, size_bytes] : report.files) {
    arena.append(files, arena.dict({{"path", arena.string(path.native())},
                                    {"bytes", arena.integer(size_bytes)}}));
  }
  const Value overflows = arena.dict();
  for (const auto& [name, count] : report.overflows)
    arena.insert(overflows, name, arena.integer(count));
  return to_json(arena.dict({
                     {"source", arena.string(report.source.native())},
                     {"source_format", arena.string(report.source_format)},
                     {"dry_run", Arena::boolean(report.is_dry_run)},
                     {"files", files},
                     {"tensors", arena.integer(report.tensors)},
                     {"bytes", arena.integer(report.size_bytes)},
                     {"checked_bytes", arena.integer(report.checked_bytes)},
                     {"unchecked_bytes", arena.integer(report.unchecked_bytes)},
                     {"overflows", overflows},
                     {"notes", arena.strings(report.notes)},
                     {"warnings", arena.strings(report.warnings)},
                     {"seconds", arena.real(report.seconds)},
                 }),
                 JsonStyle::kIndented);
}

std::string to_json(const Inspection& inspection, bool with_tensors) {
  Arena arena;
  const Origin& origin = inspection.origin;
  const Value root = arena.dict({
      {"path", arena.string(origin.path.native())},
      {"format", arena.string(origin.format)},
      {"ranks", arena.integer(origin.ranks)},
      {"degrees", arena.dict({{"dp", maybe(arena, origin.degrees.dp)},
                              {"tp", maybe(arena, origin.degrees.tp)},
                              {"pp", maybe(arena, origin.degrees.pp)},
                              {"ep", maybe(arena, origin.degrees.ep)}})},
      {"step", maybe(arena, inspection.step)},
      {"parameters", arena.integer(inspection.parameters)},
      {"parts", parts(arena, inspection)},
      {"extras", arena.strings(inspection.extra_keys)},
      {"files", paths(arena, origin.files)},
      {"side_files", paths(arena, inspection.side_files)},
      {"notes", arena.strings(inspection.notes)},
  });
  const Value maps = arena.dict();
  for (const Inspection::Part& part : inspection.parts) {
    if (part.map) arena.insert(maps, part.name, map_of(arena, *part.map));
  }
  if (!maps.pairs().empty()) arena.insert(root, "map", maps);
  if (with_tensors) arena.insert(root, "tensors", tensors(arena, inspection));
  return to_json(root, JsonStyle::kIndented);
}

std::string to_json(const Error& error) {
  constexpr std::array kKinds{"usage",     "not_found", "damaged", "unsupported",
                              "ambiguous", "exists",    "system",  "cancelled"};
  Arena arena;
  const Value fields =
      arena.dict({{"kind", arena.string(kKinds[static_cast<size_t>(error.kind())])},
                  {"message", arena.string(error.message())},
                  {"details", arena.strings(error.details())},
                  {"hint", error.hint().empty() ? Value() : arena.string(error.hint())}});
  return to_json(arena.dict({{"error", fields}}), JsonStyle::kIndented);
}

}  // namespace reshard
