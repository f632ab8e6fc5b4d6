#include "storage/unfinished_mark.h"

#include "base/text.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

constexpr std::string_view kMarkPrefix = ".reshard-unfinished-";
constexpr int64_t kLargestMark = int64_t{64} << 20;
constexpr int64_t kMostCoveredNames = 1'000'000;
/// No output has its files in deeper folders than this.
constexpr int kDeepestOutput = 3;

std::string own_mark_name(const Location& folder) {
  return std::string(kMarkPrefix) + folder.context().id();
}

}  // namespace

std::set<std::string> top_level_names(const Plan& plan) {
  std::set<std::string> names;
  for (const Output& output : plan.outputs) names.insert(*Path(output.name).begin());
  return names;
}

std::set<std::string> names_covered_by(const Location& mark) {
  try {
    const std::string text = read_file(mark, kLargestMark);
    if (std::ranges::count(text, '\n') > kMostCoveredNames)
      throw unsupported("{}: it lists more than the limit of {} names", mark, kMostCoveredNames);
    std::set<std::string> names;
    for (std::string& name : split(text, '\n')) {
      // Git may have changed the line endings of a copy.
      if (name.ends_with('\r')) name.pop_back();
      names.insert(std::move(name));
    }
    return names;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    return {};  // Its job has just finished.
  }
}

std::vector<Location> marks_over(const Location& folder, const std::set<std::string>& names) {
  std::vector<Location> marks;
  if (!is_folder(folder)) return marks;
  for (const std::string& name : list_folder(folder)) {
    if (!name.starts_with(kMarkPrefix) || name == own_mark_name(folder)) continue;
    if (std::ranges::any_of(names_covered_by(folder / name),
                            [&](const std::string& covered) { return names.contains(covered); }))
      marks.push_back(folder / name);
  }
  return marks;
}

std::optional<Error> unfinished_upload_of(const Location& folder, std::set<std::string> names) {
  // A local folder has a mark only if it was copied from a bucket.
  const bool is_local = folder.store().abilities().renames;
  Location at = folder;
  for (int depth = 0; depth < (is_local ? 1 : kDeepestOutput) && at.path().has_relative_path();
       ++depth) {
    std::vector<Location> marks;
    try {
      marks = marks_over(at, names);
    } catch (const Error& error) {
      if (depth == 0 && (!is_local || error.kind() == ErrorKind::kUnsupported)) throw;
      break;  // A folder above the checkpoint may well be closed to the user.
    }
    if (!marks.empty()) {
      return damaged("{}: a job has not finished writing here, so files may be missing", marks[0])
          .with_hint(message("wait for that job, or run it again with {}", option::kResume(true)));
    }
    names = {at.filename()};
    at = at.parent_path();
  }
  return std::nullopt;
}

Location set_mark(const Location& folder, const std::set<std::string>& names,
                  std::span<const Location> replaced) {
  Location mark = folder / own_mark_name(folder);
  std::string text;
  for (const std::string& name : names) text += name + '\n';
  make_folder(folder);
  const FileHandle file = open_handle(mark, Store::Mode::kCreate);
  file->allocate(std::ssize(text));
  file->write(0, text);
  try {
    file->close();
    folder.store().refresh();
    for (const Location& other : marks_over(folder, names)) {
      if (std::ranges::count(replaced, other) == 0)
        throw already_exists("{}: another job has just begun to write here", other);
    }
  } catch (...) {
    remove_tree(mark);
    throw;
  }
  std::ranges::for_each(replaced, remove_tree);
  return mark;
}

void require_mark(const Location& mark) {
  try {
    std::array<char, 1> byte{};
    open_handle(mark, Store::Mode::kRead)->read(0, byte);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    throw already_exists("{}: another job has taken this output over", mark.parent_path());
  }
}

}  // namespace reshard
