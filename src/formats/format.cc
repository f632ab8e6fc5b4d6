#include "formats/format.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "storage/files.h"

namespace reshard {

Folder Folder::list(fs::path path) {
  std::vector<std::string> names = list_folder(path);
  std::erase_if(names, [](std::string_view name) {
    return (name.starts_with('.') && name != ".metadata") || name.starts_with('#') ||
           name.ends_with('~') || is_one_of(name, {"__MACOSX", "__pycache__", "Thumbs.db"});
  });
  return {std::move(path), std::move(names)};
}

bool Folder::has(std::string_view name) const {
  return std::ranges::binary_search(names, name, natural_less);
}

fs::path parent_of(const fs::path& path) {
  if (path.filename() == "." || path.filename() == "..") return fs::canonical(path).parent_path();
  return path.has_parent_path() ? path.parent_path() : ".";
}

std::string own_name(const fs::path& path) {
  return (path.filename() == "." || path.filename() == ".." ? fs::canonical(path) : path)
      .filename();
}

std::vector<std::string> own_files(const Candidate& candidate, const fs::path& folder) {
  std::set<std::string> names(candidate.members.begin(), candidate.members.end());
  names.insert(candidate.companions.begin(), candidate.companions.end());
  std::vector<std::string> files;
  for (const std::string& name : names) {
    if (!is_folder(folder / name)) {
      files.push_back(name);
      continue;
    }
    for (const fs::path inner : files_below(folder / name)) {
      const auto matches = [&](const std::string& glob) {
        return matches_glob(glob, inner.filename());
      };
      if (std::ranges::any_of(candidate.inner_files, matches)) files.push_back(name / inner);
    }
  }
  return files;
}

}  // namespace reshard
