// Files are read and written with pread and pwrite, and never mapped. So a short input or a full
// disk is an error, and not a signal.
#include "storage/local_store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "storage/direct_reader.h"
#include "storage/files.h"

namespace reshard {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

/// Repeats a system call for as long as signals interrupt it.
template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

bool means_unsupported(int code) { return code == EOPNOTSUPP || code == ENOSYS || code == EINVAL; }

FileStatus status_from(const struct stat& status) {
  using Kind = FileStatus::Kind;
  Kind kind = Kind::kOther;
  if (S_ISREG(status.st_mode)) kind = Kind::kFile;
  if (S_ISDIR(status.st_mode)) kind = Kind::kFolder;
  if (S_ISLNK(status.st_mode)) kind = Kind::kLink;
  const std::chrono::sys_time<std::chrono::nanoseconds> modified(
      std::chrono::seconds(static_cast<uint32_t>(status.st_mtim.tv_sec)) +
      std::chrono::nanoseconds(status.st_mtim.tv_nsec));
  return {.kind = kind,
          .size_bytes = status.st_size,
          .version = std::chrono::file_clock::from_sys(modified).time_since_epoch().count(),
          .permissions = status.st_mode & ALLPERMS,
          .hard_links = static_cast<int64_t>(status.st_nlink),
          .inode = std::pair(status.st_dev, status.st_ino)};
}

int flags_for(Store::Mode mode) {
  switch (mode) {
    case Store::Mode::kWrite: return O_WRONLY;
    case Store::Mode::kUpdate: return O_RDWR;
    case Store::Mode::kLock: return O_RDWR | O_CREAT | O_NOFOLLOW;
    case Store::Mode::kCreate: return O_WRONLY | O_CREAT | O_EXCL;
    case Store::Mode::kRead: break;
  }
  return O_RDONLY;
}

class LocalFile final : public Store::File {
 public:
  LocalFile(std::string path, int flags, uint32_t permissions,
            std::shared_ptr<DirectReader> direct_reader = nullptr)
      : path_(std::move(path)),
        direct_reader_(std::move(direct_reader)),
        descriptor_(
            uninterrupted([&] { return ::open(path_.c_str(), flags | O_CLOEXEC, permissions); })) {
    check(descriptor_, (flags & O_EXCL) != 0 ? "create it" : "open it");
  }
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;
  ~LocalFile() override {
    if (descriptor_ >= 0) ::close(descriptor_);
    if (direct_descriptor_ >= 0) ::close(direct_descriptor_);
  }

  FileStatus status() const override {
    struct stat status{};
    check(::fstat(descriptor_, &status), "examine it");
    return status_from(status);
  }

  void read(int64_t offset, std::span<char> into) const override {
    while (!into.empty()) {
      const ssize_t count =
          uninterrupted([&] { return ::pread(descriptor_, into.data(), into.size(), offset); });
      check(count, "read it");
      if (count == 0)
        throw damaged("{}: it shrank while being read, and now ends before byte {}", path_, offset);
      offset += count;
      into = into.subspan(count);
    }
  }

  bool is_known_to_be_cold() const override { return is_cold(descriptor_, status().size_bytes); }

  // Small reads gain from the kernel's readahead.
  void read_direct(int64_t offset, std::span<char> into) const override {
    size_t done = 0;
    if (direct_reader_ && std::ssize(into) >= kEfficientReadBytes) {
      // Threads share this file, so its own descriptor cannot change its mode.
      std::call_once(direct_is_opened_, [&] {
        direct_descriptor_ = ::open(formatted("/proc/self/fd/{}", descriptor_).c_str(),
                                    O_RDONLY | O_DIRECT | O_CLOEXEC);
      });
      if (direct_descriptor_ >= 0) done = direct_reader_->read(direct_descriptor_, offset, into);
    }
    read(offset + static_cast<int64_t>(done), into.subspan(done));
  }

  // O_DIRECT takes only whole pages. What it leaves, or refuses, goes through the page cache.
  void write_direct(int64_t offset, std::string_view bytes) override {
    const size_t page = page_bytes();
    const bool is_aligned = (offset | reinterpret_cast<uintptr_t>(bytes.data())) % page == 0;
    const size_t whole_pages = bytes.size() - (bytes.size() % page);
    ssize_t count = 0;
    if (is_aligned && whole_pages > 0 && !lacks_direct_ && set_direct(true)) {
      count =
          uninterrupted([&] { return ::pwrite(descriptor_, bytes.data(), whole_pages, offset); });
      if (count < 0 && means_unsupported(errno)) {
        lacks_direct_ = true;
        count = 0;
      }
      check(count, "write it");
    }
    if (count < std::ssize(bytes)) write(offset + count, bytes.substr(count));
  }

  void write(int64_t offset, std::string_view bytes) override {
    set_direct(false);
    while (!bytes.empty()) {
      const ssize_t count =
          uninterrupted([&] { return ::pwrite(descriptor_, bytes.data(), bytes.size(), offset); });
      if (count == 0) errno = ENOSPC;
      check(count - 1, "write it");
      offset += count;
      bytes.remove_prefix(count);
    }
  }

  // Network file systems report failed writes here.
  void close() override {
    if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR)
      throw cannot(path_, "finish writing it", last_error());
  }

  // posix_fallocate is avoided, since its fallback is to write every block.
  void allocate(int64_t size_bytes) override {
    const std::string action = "reserve " + human_bytes(size_bytes);
    int result = uninterrupted([&] { return ::fallocate(descriptor_, 0, 0, size_bytes); });
    if (result != 0 && means_unsupported(errno))
      result = uninterrupted([&] { return ::ftruncate(descriptor_, size_bytes); });
    check(result, action);
  }

  // This is only a hint. A write that fails is reported by the sync.
  void start_writeback() override { ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

  void sync() override {
    if (uninterrupted([&] { return ::fsync(descriptor_); }) != 0 && !means_unsupported(errno))
      throw cannot(path_, "sync it", last_error());
  }

  void drop_cache() override { ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED); }

  // Bucket mounts give all files the same permissions, and refuse to change them.
  void restrict_to(uint32_t permissions) override {
    const uint32_t now = status().permissions;
    if ((now & permissions) != now) ::fchmod(descriptor_, now & permissions);
  }

  Store::Lock try_lock(bool is_shared) override {
    const int operation = (is_shared ? LOCK_SH : LOCK_EX) | LOCK_NB;
    if (uninterrupted([&] { return ::flock(descriptor_, operation); }) == 0)
      return Store::Lock::kTaken;
    return errno == EWOULDBLOCK ? Store::Lock::kBusy : Store::Lock::kUnsupported;
  }

  // A new descriptor has the lowest number that is free. So its number tells how many files the
  // whole process has open, with those of all other jobs.
  bool may_stay_open() const override { return descriptor_ < open_file_limit() / 2; }

 private:
  /// Returns false if the file system refuses.
  bool set_direct(bool is_direct) {
    if (is_direct == is_direct_) return true;
    if (::fcntl(descriptor_, F_SETFL, is_direct ? O_DIRECT : 0) == 0) {
      is_direct_ = is_direct;
    } else {
      lacks_direct_ = true;
    }
    return is_direct == is_direct_;
  }

  void check(int64_t result, std::string_view action) const {
    if (result < 0) throw cannot(path_, action, last_error());
  }

  std::string path_;
  std::shared_ptr<DirectReader> direct_reader_;
  int descriptor_;
  mutable std::once_flag direct_is_opened_;
  mutable int direct_descriptor_ = -1;
  bool is_direct_ = false;
  bool lacks_direct_ = false;
};

class LocalStore final : public Store {
 public:
  Abilities abilities() const override { return {}; }

  FileStatus status(const std::string& path, bool follows_links) override {
    struct stat status{};
    if ((follows_links ? ::stat : ::lstat)(path.c_str(), &status) == 0) return status_from(status);
    return {.problem = errno == ENOENT ? std::error_code() : last_error()};
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names;
    std::error_code code;
    for (fs::directory_iterator entry(folder, code), end; !code && entry != end;
         entry.increment(code))
      names.push_back(entry->path().filename());
    if (code) throw cannot(folder, "list it", code);
    return names;
  }

  std::unique_ptr<File> open(const std::string& path, Mode mode, uint32_t permissions) override {
    return std::make_unique<LocalFile>(path, flags_for(mode), permissions, direct_reader_);
  }

  void remove(const std::string& path) override {
    std::error_code code;
    fs::remove_all(path, code);
    if (code) throw cannot(path, "remove it", code);
  }

  void rename(const std::string& from, const std::string& to) override {
    if (uninterrupted([&] { return ::rename(from.c_str(), to.c_str()); }) == 0) return;
    const std::error_code code = last_error();
    throw cannot(from, "rename it to " + to, code);
  }

  void make_folder(const std::string& folder) override {
    std::error_code code;
    do {
      fs::create_directories(folder, code);
    } while (code == std::errc::interrupted);
    if (code) throw cannot(folder, "create the folder", code);
  }

  bool remove_if_empty(const std::string& folder) override { return ::rmdir(folder.c_str()) == 0; }

  void sync_folder(const std::string& folder) override {
    // There is no way to sync a folder that the user may pass through but not read.
    if (::access(folder.c_str(), R_OK) != 0 && errno == EACCES) return;
    LocalFile(folder, O_RDONLY | O_DIRECTORY, 0).sync();
  }

  std::string absolute(const std::string& path, bool follows_links) override {
    std::error_code code;
    fs::path whole = fs::absolute(path, code);
    if (!code && follows_links) whole = fs::weakly_canonical(whole, code);
    if (code) throw cannot(path, "resolve it", code);
    return whole;
  }

  std::optional<int64_t> free_bytes(const std::string& folder) override {
    std::error_code code;
    const fs::space_info space = fs::space(folder, code);
    // Some FUSE mounts report no capacity at all.
    if (code || space.capacity == 0) return std::nullopt;
    return static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
  }

 private:
  std::shared_ptr<DirectReader> direct_reader_ = std::make_shared<DirectReader>();
};

}  // namespace

std::unique_ptr<Store::File> open_temporary_file() {
  std::error_code code;
  const fs::path folder = fs::temp_directory_path(code);
  if (code) throw cannot("$TMPDIR", "use it", code);
  const std::string path = folder / ("reshard-" + random_name());
  auto file = std::make_unique<LocalFile>(path, O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  ::unlink(path.c_str());
  return file;
}

std::shared_ptr<Context> make_context(JobSettings settings, Frontend frontend) {
  return std::make_shared<Context>(std::move(settings), std::move(frontend),
                                   std::make_shared<LocalStore>());
}

}  // namespace reshard
