// Where a job's bytes are. Local files are one store. A caller can plug in others, such as a
// bucket, through JobSettings::stores.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "reshard/error.h"

namespace reshard {

inline constexpr uint32_t kUsualPermissions = 0666;

struct FileStatus {
  enum class Kind : uint8_t { kMissing, kFile, kFolder, kLink, kOther };

  Kind kind = Kind::kMissing;
  int64_t size_bytes = 0;
  /// A number that changes whenever the file's bytes do, such as the time of the last write.
  int64_t version = 0;
  uint32_t permissions = kUsualPermissions;
  /// The link count and the (device, inode) pair matter only where a file can have several names.
  int64_t hard_links = 1;
  std::optional<std::pair<uint64_t, uint64_t>> inode{};
  /// Why the file could not be examined, if `kind` is kMissing although it may exist.
  std::error_code problem{};
};

/// A store gets the part of a path that follows its scheme: "/bucket/run" for "s3://bucket/run".
/// Many threads call it at once. It reports a failure by throwing a reshard::Error that names the
/// path. The functions that have a body are for what only some stores can do.
class RESHARD_API Store {
 public:
  /// What the store can do, which decides how a job writes to it.
  struct Abilities {
    /// Whether it writes at any offset. If not, each file is written once from front to back.
    bool writes_anywhere = true;
    /// Whether it can rename files. If not, files are written under their final names with indexes
    /// last, and what is in their way is removed first. A store that renames must also write
    /// anywhere.
    bool renames = true;
    /// Whether each request is slow. A job then joins its reads, and keeps many in flight.
    bool is_remote = false;
  };

  enum class Mode : uint8_t {
    kRead,
    kCreate,  ///< Creates the file, and fails if it exists.
    kWrite,   ///< This and the following modes are used only if the store writes anywhere.
    kUpdate,  ///< Reads and writes.
    kLock,    ///< Opens a file for `try_lock`, and creates it if it is missing.
  };

  enum class Lock : uint8_t { kTaken, kBusy, kUnsupported };

  /// An open file. Threads share one that is open for reading.
  class File {
   public:
    virtual ~File() = default;

    /// The status of the version that was opened.
    virtual FileStatus status() const = 0;
    /// Fills all of `into` from `offset` on, or throws.
    virtual void read(int64_t offset, std::span<char> into) const = 0;
    virtual void write(int64_t offset, std::string_view bytes) = 0;
    /// Ends the writing. A file that is dropped without this call belongs to a job that failed.
    /// A store that cannot rename must then discard it.
    virtual void close() {}

    /// Tells a new file its final size before the first write. It may claim the room for that.
    virtual void allocate(int64_t /*size_bytes*/) {}
    /// Whether much of the file is in no cache, so that `read_direct` would lose little time.
    virtual bool is_known_to_be_cold() const { return false; }
    /// Like `read`, but past any cache if the store can.
    virtual void read_direct(int64_t offset, std::span<char> into) const { read(offset, into); }
    /// Like `write`, but past any cache if the store can. The bytes will soon be synced, and will
    /// not be read again.
    virtual void write_direct(int64_t offset, std::string_view bytes) { write(offset, bytes); }
    /// Starts flushing what was written so far, so that a later `sync` is short.
    virtual void start_writeback() {}
    /// Waits until what was written would survive a power cut.
    virtual void sync() {}
    /// Makes the next reads come from the disk and not from a cache.
    virtual void drop_cache() {}
    /// Takes away any permission beyond these.
    virtual void restrict_to(uint32_t /*permissions*/) {}
    /// Locks the file until it is closed, without waiting. Many can hold a shared lock at once.
    virtual Lock try_lock(bool /*is_shared*/) { return Lock::kUnsupported; }
    /// False if open files are getting scarce, so that this one should not be kept for later.
    virtual bool may_stay_open() const { return true; }
  };

  virtual ~Store() = default;

  virtual Abilities abilities() const = 0;
  virtual FileStatus status(const std::string& path, bool follows_links) = 0;
  /// The names in a folder, in any order.
  virtual std::vector<std::string> list(const std::string& folder) = 0;
  /// Opens a file. `permissions` apply only if this call creates it.
  virtual std::unique_ptr<File> open(const std::string& path, Mode mode, uint32_t permissions) = 0;
  /// Removes a file, or a folder with all that is in it. It is no error if there is none.
  virtual void remove(const std::string& path) = 0;

  /// Moves a file, and replaces one that is at `to`. A store that does not override this must say
  /// in its abilities that it cannot rename.
  virtual void rename(const std::string& from, const std::string& /*to*/) {
    throw Error(ErrorKind::kUnsupported, from + ": its store claims to rename files, but cannot");
  }
  /// Forgets what the store remembers of its files, so that `status` and `list` ask again.
  virtual void refresh() {}
  /// Makes a folder and those above it, unless they are there.
  virtual void make_folder(const std::string& /*folder*/) {}
  /// Removes a folder if it is empty, and returns whether it was removed.
  virtual bool remove_if_empty(const std::string& /*folder*/) { return false; }
  /// Waits until the names in a folder would survive a power cut.
  virtual void sync_folder(const std::string& /*folder*/) {}
  /// Makes a path absolute. With `follows_links` it also resolves links, as far as the path exists.
  virtual std::string absolute(const std::string& path, bool /*follows_links*/) { return path; }
  /// The free space in a folder that exists. Unset if it is not known.
  virtual std::optional<int64_t> free_bytes(const std::string& /*folder*/) { return std::nullopt; }
};

}  // namespace reshard
