#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "cli/arguments.h"
#include "cli/command.h"
#include "core/box.h"
#include "jobs/inspect/inspect.h"

namespace reshard::cli {
namespace {

constexpr size_t kMostRows = 24;
constexpr int64_t kMostColumns = 32;

std::string strip_of(const RankMap::Row& row, int64_t files_per_column) {
  std::string strip;
  for (auto files = std::span(row.bytes_in_files); !files.empty();) {
    const auto column = files.first(std::min<size_t>(files.size(), files_per_column));
    const int64_t bytes = std::accumulate(column.begin(), column.end(), int64_t{0});
    strip += bytes == 0 ? '.' : bytes >= row.size_bytes ? '#' : '+';
    files = files.subspan(column.size());
  }
  return strip;
}

/// Where each rank has a folder, the files' own names are all alike.
std::string short_name(const Path& file, const RankMap& map) {
  const bool is_one_folder =
      Path(map.files.front()).parent_path() == Path(map.files.back()).parent_path();
  return is_one_folder ? file.filename() : file.parent_path().filename() / file.filename();
}

/// Draws a row for each stretch of layers and a column for each file, or for several if many.
std::string drawing_of(const RankMap& map, std::string_view part) {
  if (map.files.empty()) return "";
  const int64_t files_per_column = divide_up(std::ssize(map.files), kMostColumns);
  std::string span = short_name(map.files.front(), map);
  if (map.files.size() > 1) span += " to " + short_name(map.files.back(), map);
  std::string text =
      formatted("\n{}: {}, {} to a column (# has all, + some, . none)\n  {}\n", part,
                counted(std::ssize(map.files), "file"), files_per_column, printable(span));
  for (const RankMap::Row& row : with_at_most(map, kMostRows).rows) {
    text += formatted(
        "  {}  {:>9}  {}\n", strip_of(row, files_per_column), human_bytes(row.size_bytes),
        printable(row.first == row.last ? row.first : formatted("{} to {}", row.first, row.last)));
  }
  return text;
}

std::string with_commas(int64_t number) {
  std::string digits = std::to_string(number);
  for (int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string labelled(std::string_view label, std::string_view text) {
  return formatted("{:<12}{}\n", label, printable(text));
}

std::string layout_of(const Inspection& inspection) {
  std::string text = inspection.ranks == 1 ? "none" : counted(inspection.ranks, "rank");
  const Degrees& degrees = inspection.degrees;
  for (const auto& [name, degree] :
       {std::pair("dp", degrees.dp), {"tp", degrees.tp}, {"pp", degrees.pp}, {"ep", degrees.ep}}) {
    if (degree) text += formatted(", {} {}", name, *degree);
  }
  return text;
}

std::string sizes_of(const Inspection::PartSummary& part) {
  std::vector<std::string> shares;
  for (const auto& [dtype, amount] : part.by_dtype) {
    shares.push_back(formatted("{} {}", human_bytes(amount.size_bytes), name_of(dtype)));
  }
  return formatted("{}: {}", counted(part.total.tensors, "tensor"), join(shares, ", "));
}

std::string type_of(const TensorInfo& tensor) {
  return formatted("{}{}", name_of(tensor.dtype), to_string(tensor.shape));
}

std::string table_of(const Inspection::PartSummary& part) {
  constexpr size_t kWidestColumn = 80;
  size_t name_width = 0;
  size_t type_width = 0;
  for (const Inspection::ListedTensor& one : part.tensors) {
    name_width = std::max(name_width, std::min(one.name.size(), kWidestColumn));
    type_width = std::max(type_width, type_of(one).size());
  }
  std::string text = formatted("\n{}:\n", name_of(part.part));
  for (const Inspection::ListedTensor& one : part.tensors) {
    std::string remark =
        one.tied_to.empty() ? human_bytes(one.size_bytes) : "tied to " + one.tied_to;
    if (one.problem) remark = "unreadable";
    text += formatted("  {:<{}}  {:<{}}  {}\n", printable(one.name), name_width, type_of(one),
                      type_width, printable(remark));
  }
  return text;
}

bool has_kept_all(const JobReport& report) { return report.kept_files == std::ssize(report.files); }

std::string outcome_of(const JobReport& report) {
  std::vector<std::string> clauses;
  if (report.checked_bytes > 0)
    clauses.push_back(human_bytes(report.checked_bytes) + " passed its checksums");
  if (report.unchecked_bytes > 0)
    clauses.push_back(human_bytes(report.unchecked_bytes) + " was unchecked");
  std::string text = clauses.empty() ? "" : formatted("of the input, {}\n", join(clauses, " and "));
  if (report.kept_files > 0 && !has_kept_all(report))
    text +=
        formatted("kept {} that an earlier job had finished\n", counted(report.kept_files, "file"));
  return text + (report.is_verified ? "verified: the output reads back as the source\n" : "");
}

std::string digests_of(std::span<const PartDigest> digests) {
  std::string text;
  for (const PartDigest& part : digests) {
    text += formatted("\n{}  {}\n", part.digest, name_of(part.part));
    for (const auto& [name, digest] : part.tensors)
      text += formatted("{}    {}\n", digest, printable(name));
  }
  return text;
}

std::string summarize(const Verdict& verdict) {
  std::string text;
  for (const Problem& problem : verdict.problems)
    text +=
        formatted("{}: {}\n", name_of(problem.kind), problem.error.spelled(spell_as_flag).what());
  for (const Note& what : verdict.unchecked)
    text += formatted("not checked: {}\n", printable(what.brief(spell_as_flag)));
  text += formatted(
      "{}: {} in {} and {}", printable(verdict.path),
      verdict.problems.empty() ? "no problems" : counted(std::ssize(verdict.problems), "problem"),
      counted(verdict.files, "file"), counted(verdict.tensors, "tensor"));
  if (verdict.checked_bytes > 0)
    text += formatted("; {} had checksums", human_bytes(verdict.checked_bytes));
  return text + "\n";
}

std::string summarize(const Comparison& comparison) {
  std::string text;
  for (const Mismatch& one : comparison.mismatches)
    text +=
        formatted("{:<10}{}: {}\n", name_of(one.part), printable(one.name), printable(one.message));
  std::vector<std::string> parts;
  for (const Part part : comparison.parts) parts.emplace_back(name_of(part));
  const bool is_exact = comparison.largest_error == 0;
  const std::string verdict = !comparison.mismatches.empty()
                                  ? counted(std::ssize(comparison.mismatches), "difference")
                              : is_exact ? "equal"
                                         : "equal within the tolerance";
  return text +
         formatted(
             "{}: compared {} ({}){}\n", verdict, counted(comparison.tensors, "tensor"),
             join(parts, ", "),
             is_exact ? "" : formatted("; the largest error is {:.3g}", comparison.largest_error));
}

std::string summarize(const JobReport& report) {
  const JobReport::File& last = report.files.back();
  const std::string where = report.files.size() == 1
                                ? last.path.string()
                                : formatted("{} in {}", counted(std::ssize(report.files), "file"),
                                            report.folder.string());
  const std::string what = formatted("{} ({}) to {}", counted(report.tensors, "tensor"),
                                     human_bytes(report.size_bytes), printable(where));
  if (!report.is_dry_run) {
    if (has_kept_all(report))
      return formatted("an earlier job has already written {}\n{}", what, outcome_of(report));
    const double rate = static_cast<double>(report.size_bytes) / report.seconds;
    return formatted("wrote {} in {:.2f} s, {}/s\n{}", what, report.seconds,
                     human_bytes(static_cast<int64_t>(rate)), outcome_of(report));
  }
  std::string text = formatted("dry run: would write {}\n", what);
  if (report.files.size() == 1) return text;
  for (const auto& [path, size_bytes] : report.files) {
    text += formatted("  {:>9}  {}\n", human_bytes(size_bytes), printable(path.string()));
  }
  return text;
}

/// The options that were needed to read the checkpoint are needed again.
std::string export_command(const Inspection& inspection, const Request& request) {
  // A path that starts with a dash would pass for a flag.
  const std::string lead = inspection.path.starts_with('-') ? "./" : "";
  std::string command =
      formatted("reshard convert {} model --to hf", shell_quoted(lead + inspection.path));
  const auto add = [&](OptionName option, const std::string& value) {
    if (!value.empty()) command += " " + spell_as_flag(option(value));
  };
  const SourceOptions& source = request.get<SourceOptions>();
  add(option::kKey, source.key);
  add(option::kShapes, source.shapes);
  add(option::kRules, source.rules);
  add(option::kSourceRanks, source.source_ranks ? std::to_string(*source.source_ranks) : "");
  for (const std::string& setting : source.ignored_settings) add(option::kIgnoreSetting, setting);
  add(option::kLike, inspection.is_described ? "" : "BASE");
  return command;
}

std::string summarize(const Inspection& inspection, const Request& request) {
  constexpr size_t kMostNamed = 8;
  std::string text =
      labelled("path", inspection.path) +
      labelled("format", formatted("{} ({})", inspection.format, inspection.detail)) +
      labelled("class",
               inspection.architecture.empty() ? "not recorded" : inspection.architecture) +
      labelled("sharding", layout_of(inspection)) +
      labelled("step", inspection.step ? std::to_string(*inspection.step) : "not recorded") +
      labelled("parameters", with_commas(inspection.parameters));
  for (const Inspection::PartSummary& part : inspection.parts)
    text += labelled(name_of(part.part), sizes_of(part));
  if (!inspection.extra_keys.empty())
    text += labelled("also holds", abridged(inspection.extra_keys, kMostNamed));
  std::vector<std::string> beside = inspection.side_files;
  for (std::string& file : beside) file = Path(file).filename();
  if (!beside.empty()) text += labelled("beside it", abridged(beside, kMostNamed));
  for (const auto& [global, file] : inspection.unknown_globals)
    text += labelled("would call", formatted("{}, in {}", global, file));
  if (inspection.parameters > 0) text += labelled("to export", export_command(inspection, request));
  for (const Inspection::PartSummary& part : inspection.parts) {
    if (part.map) text += drawing_of(*part.map, name_of(part.part));
  }
  if (request.get<OtherOptions>().lists_tensors) {
    for (const Inspection::PartSummary& part : inspection.parts) text += table_of(part);
  }
  return text + digests_of(inspection.digests);
}

}  // namespace

std::string summary_of(const Result& result, const Request& request) {
  if (const auto* inspection = std::get_if<Inspection>(&result))
    return summarize(*inspection, request);
  if (const auto* verdict = std::get_if<Verdict>(&result)) return summarize(*verdict);
  if (const auto* comparison = std::get_if<Comparison>(&result)) return summarize(*comparison);
  return summarize(std::get<JobReport>(result));
}

}  // namespace reshard::cli
