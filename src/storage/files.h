// Questions about files and folders, and changes to them, in whichever store they lie.
#pragma once

#include <set>

#include "base/context.h"

namespace reshard {

/// Makes the error "`path`: cannot `action`: reason" for a failed system call.
Error cannot(std::string_view path, std::string_view action, std::error_code code);

FileStatus status_of(const Location& path, bool follows_links = true);
/// `is_file` and `is_folder` follow links, and are false for a path that cannot be examined.
bool is_file(const Location& path);
bool is_folder(const Location& path);
/// Whether anything has this name, even a broken link.
bool is_present(const Location& path);
bool is_link(const Location& path);
bool is_same_file(const Location& left, const Location& right);

/// Tells whether a file has changed. It omits the inode, which some network file systems change.
struct FileStamp {
  int64_t size_bytes = 0;
  int64_t version = 0;

  bool operator==(const FileStamp&) const = default;
};

/// The stamp of a file, following links. Throws unless `path` is a regular file.
FileStamp stamp_of(const Location& path);

/// The absolute path, which stays right if the caller changes its working folder.
Location absolute(const Location& path);
/// The absolute path with links resolved, as far as the path exists.
Location canonical(const Location& path);
/// The folder that holds `path`. Links are not resolved, since in the Hugging Face cache only the
/// link has its siblings beside it.
Location parent_of(const Location& path);
/// The last part of the path, with "." and ".." resolved.
std::string own_name(const Location& path);

/// Whether a name has the form "org/name" of a model on the Hugging Face Hub.
bool looks_like_model_id(std::string_view name);

/// A set of files and all folders above them. It knows each of those under any of its names.
class Ancestors {
 public:
  explicit Ancestors(std::span<const Location> files);
  bool includes(const Location& path) const;

 private:
  std::set<std::string> identities_;
};

/// Whether `path` is `folder` or lies below it, once links are resolved. `path` need not exist.
bool is_within(const Location& path, const Location& folder);

/// The names in a folder, with numbers in numeric order.
std::vector<std::string> list_folder(const Location& folder);

/// A folder and its listing.
struct Folder {
  Location path;
  /// The sorted names, without hidden files (but for ".metadata") and editors' or systems' litter.
  std::vector<std::string> names;

  static Folder list(Location path);
  bool has(std::string_view name) const;
  /// The path of one of the names. It has no leading "./", which would clutter messages.
  Location operator/(std::string_view name) const {
    return path.path() == "." ? path.with_path(name) : path / name;
  }
};

/// The paths of all files below `root`, relative to it. A link counts as a file.
std::vector<std::string> files_below(const Location& root);
/// The free space for a file at `path`, which need not exist yet. Unset if the store cannot tell.
std::optional<int64_t> free_bytes_at(const Location& path);

using FileHandle = std::unique_ptr<Store::File>;

FileHandle open_handle(const Location& path, Store::Mode mode,
                       uint32_t permissions = kUsualPermissions);
inline void make_folder(const Location& folder) { folder.store().make_folder(folder.path()); }
/// Renames a file. Both paths must lie in one store.
void move_file(const Location& from, const Location& to);
inline void remove_tree(const Location& path) { path.store().remove(path.path()); }
/// Removes each folder above `name` that is empty, up to `root`, which stays.
void remove_empty_parents(const Location& root, const Path& name);
inline void sync_folder(const Location& folder) { folder.store().sync_folder(folder.path()); }

}  // namespace reshard
