#include "storage/files.h"

#include "base/text.h"

namespace reshard {
namespace {

using FileKind = FileStatus::Kind;

/// A key that all names of one file share. Empty if there is no such file.
std::string identity_of(const Location& path) {
  const FileStatus status = status_of(path);
  if (status.kind == FileKind::kMissing) return "";
  if (status.inode) return formatted("{} {}", status.inode->first, status.inode->second);
  return (canonical(path) / "").lexically_normal().string();
}

bool ends_in_dots(const Location& path) { return is_one_of(path.filename(), {".", ".."}); }

}  // namespace

Error cannot(std::string_view path, std::string_view action, std::error_code code) {
  if (code == std::errc::no_such_file_or_directory)
    return not_found("{}: cannot {}: {}", path, action, code.message());
  return system_failure("{}: cannot {}: {}", path, action, code.message());
}

FileStatus status_of(const Location& path, bool follows_links) {
  if (path.empty()) return {};
  // An empty bucket has no root of its own, but every search upwards must end there.
  if (path.path().native() == "/") return {FileKind::kFolder};
  return path.store().status(path.path(), follows_links);
}

bool is_file(const Location& path) { return status_of(path).kind == FileKind::kFile; }

bool is_folder(const Location& path) { return status_of(path).kind == FileKind::kFolder; }

bool is_present(const Location& path) {
  return status_of(path, /*follows_links=*/false).kind != FileKind::kMissing;
}

bool is_link(const Location& path) {
  return status_of(path, /*follows_links=*/false).kind == FileKind::kLink;
}

bool is_same_file(const Location& left, const Location& right) {
  const std::string identity = identity_of(left);
  return !identity.empty() && identity == identity_of(right);
}

FileStamp stamp_of(const Location& path) {
  const FileStatus status = status_of(path);
  if (status.kind == FileKind::kFile) return {status.size_bytes, status.version};
  if (status.kind != FileKind::kMissing) throw unsupported("{}: not a regular file", path);
  throw cannot(
      path.string(), is_present(path) ? "follow the link" : "open it",
      status.problem ? status.problem : make_error_code(std::errc::no_such_file_or_directory));
}

Location absolute(const Location& path) {
  if (path.empty()) return path;
  return path.with_path(path.store().absolute(path.path(), /*follows_links=*/false));
}

Location canonical(const Location& path) {
  return path.with_path(path.store().absolute(path.path(), /*follows_links=*/true));
}

Location parent_of(const Location& path) {
  if (ends_in_dots(path)) return canonical(path).parent_path();
  return path.path().has_parent_path() ? path.parent_path() : path.with_path(".");
}

std::string own_name(const Location& path) {
  return (ends_in_dots(path) ? canonical(path) : path).filename();
}

bool looks_like_model_id(std::string_view name) {
  const std::vector<std::string> parts = split(lowercase(name), '/');
  return parts.size() == 2 && std::ranges::all_of(parts, [](const std::string& part) {
           return !part.empty() && part[0] != '.' &&
                  part.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") ==
                      std::string::npos;
         });
}

Ancestors::Ancestors(std::span<const Location> files) {
  std::set<Location> seen;
  for (const Location& file : files) {
    for (Location at = canonical(file); seen.insert(at).second; at = at.parent_path())
      identities_.insert(identity_of(at));
  }
  identities_.erase("");
}

bool Ancestors::includes(const Location& path) const {
  return identities_.contains(identity_of(path));
}

bool is_within(const Location& path, const Location& folder) {
  return Ancestors({&path, 1}).includes(folder);
}

std::vector<std::string> list_folder(const Location& folder) {
  constexpr int64_t kMostNames = 1'000'000;
  std::vector<std::string> names = folder.store().list(folder.path());
  if (std::ssize(names) > kMostNames)
    throw unsupported("{}: it has more than the limit of {} names", folder, kMostNames);
  std::ranges::sort(names, natural_less);
  return names;
}

Folder Folder::list(Location path) {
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

std::vector<std::string> files_below(const Location& root) {
  std::vector<std::string> files;
  if (!is_folder(root)) return files;
  for (const std::string& name : list_folder(root)) {
    if (status_of(root / name, /*follows_links=*/false).kind != FileKind::kFolder) {
      files.push_back(name);
      continue;
    }
    for (const std::string& inner : files_below(root / name)) files.push_back(Path(name) / inner);
  }
  return files;
}

std::optional<int64_t> free_bytes_at(const Location& path) {
  Location at = absolute(path);
  while (at.path().has_relative_path() && !is_folder(at)) at = at.parent_path();
  return at.store().free_bytes(at.path());
}

FileHandle open_handle(const Location& path, Store::Mode mode, uint32_t permissions) {
  return path.store().open(path.path(), mode, permissions);
}

void move_file(const Location& from, const Location& to) {
  from.store().rename(from.path(), to.path());
}

void remove_empty_parents(const Location& root, const Path& name) {
  Path folder = name.parent_path();
  while (!folder.empty() && root.store().remove_if_empty(root.path() / folder))
    folder = folder.parent_path();
}

}  // namespace reshard
