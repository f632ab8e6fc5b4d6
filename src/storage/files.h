// The system calls that move or commit data, in one place. Files are read and written with pread
// and pwrite, never mapped, so that a short input or a full disk is an error and not a signal.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "core/source.h"

namespace reshard {

namespace fs = std::filesystem;

/// "path: cannot `action`: reason".
Error system_failure(const fs::path& path, std::string_view action, std::error_code code);

/// Tells whether a file has changed. It has no inode, which some network file systems do not keep.
struct FileStamp {
  int64_t size_bytes = 0;
  int64_t modified_ns = 0;
  bool operator==(const FileStamp&) const = default;
};

/// Follows links. Throws unless `path` is a regular file.
FileStamp stamp_of(const fs::path& path);

inline constexpr auto kUsualPermissions = static_cast<fs::perms>(0666);
/// Follows links.
fs::perms permissions_of(const fs::path& path);
class Descriptor {
 public:
  enum class Mode : uint8_t { kRead, kWrite, kUpdate, kCreate, kLock, kFolder };
  enum class Lock : uint8_t { kTaken, kBusy, kUnsupported };

  /// `permissions` are those of a file that it creates, before the umask.
  Descriptor(fs::path path, Mode mode, fs::perms permissions = kUsualPermissions);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  const fs::path& path() const { return path_; }
  FileStamp stamp() const;
  void read(int64_t offset, Bytes into) const;
  void write(int64_t offset, std::string_view bytes) const;
  /// Claims the blocks where the file system can; elsewhere it only sets the size.
  void allocate(int64_t size_bytes) const;
  /// Has the disk begin on what was written so far, and does not wait. A later sync is then short.
  void start_writeback() const;
  void sync() const;
  /// Takes away any permission beyond these, if the file system keeps permissions.
  void restrict_to(fs::perms permissions) const;
  /// Makes the next reads come from the disk. Only synced data are dropped.
  void drop_cache() const;
  /// Any number of shared locks can be held at once.
  Lock try_lock(bool is_shared) const;
  /// Network file systems report failed writes here.
  void close();

 private:
  fs::path path_;
  int number_ = -1;
};

/// These follow links, and are false for whatever cannot be seen.
bool is_file(const fs::path& path);
bool is_folder(const fs::path& path);
/// Also true of a broken link.
bool is_present(const fs::path& path);
bool is_link(const fs::path& path);
bool is_same_file(const fs::path& left, const fs::path& right);
/// Whether `path` is `folder` or lies below it, once links are resolved. Neither has to exist.
bool is_within(const fs::path& path, const fs::path& folder);

/// Some files and all folders above them, whatever they are called once links are resolved.
class Ancestors {
 public:
  explicit Ancestors(std::span<const fs::path> files);
  bool includes(const fs::path& path) const;

 private:
  /// Devices and inodes.
  std::set<std::pair<uint64_t, uint64_t>> identities_;
};

/// The names in a folder, with numbers in numeric order.
std::vector<std::string> list_folder(const fs::path& folder);
/// The paths of all files below `root`, relative to it. A link counts as a file.
std::vector<std::string> files_below(const fs::path& root);

void make_folder(const fs::path& folder);
void move_file(const fs::path& from, const fs::path& to);
void remove_tree(const fs::path& path);
/// Removes each folder above `name` that is empty, up to `root`, which stays.
void remove_empty_parents(const fs::path& root, const fs::path& name);
/// Renames a file within its folder. Returns why it could not, as on some bucket mounts.
std::error_code try_renaming(const fs::path& from, const fs::path& to);
void sync_folder(const fs::path& folder);
/// Throws for text such as "s3://bucket/run", which would otherwise be taken for a local path.
void refuse_url(const fs::path& path);

/// The room for a file at `path`, which need not exist yet. Unset if the file system does not tell.
std::optional<int64_t> free_bytes_at(const fs::path& path);
int64_t open_file_limit();
int usable_cores();

/// What all threads of the process have done so far.
struct Activity {
  std::chrono::microseconds processor_time{};
  /// How often one has stopped to wait, and how often one was made to give way.
  int64_t waits = 0;
  int64_t preemptions = 0;
};

Activity activity_so_far();

}  // namespace reshard
