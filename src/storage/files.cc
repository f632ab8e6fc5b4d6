#include "storage/files.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>
#include <utility>

#include "base/text.h"

namespace reshard {
namespace {

std::error_code last_error() { return {errno, std::generic_category()}; }

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

FileStamp stamp_from(const struct stat& status) {
  const auto modified = std::chrono::seconds(status.st_mtim.tv_sec % (int64_t{1} << 32)) +
                        std::chrono::nanoseconds(status.st_mtim.tv_nsec);
  return {status.st_size, modified.count()};
}

int flags_for(Descriptor::Mode mode) {
  switch (mode) {
    case Descriptor::Mode::kWrite: return O_WRONLY;
    case Descriptor::Mode::kUpdate: return O_RDWR;
    case Descriptor::Mode::kLock: return O_RDWR | O_CREAT | O_NOFOLLOW;
    case Descriptor::Mode::kCreate: return O_WRONLY | O_CREAT | O_EXCL;
    case Descriptor::Mode::kFolder: return O_RDONLY | O_DIRECTORY;
    case Descriptor::Mode::kRead: break;
  }
  return O_RDONLY;
}

bool means_unsupported(int code) { return code == EOPNOTSUPP || code == ENOSYS || code == EINVAL; }

}  // namespace

Error system_failure(const fs::path& path, std::string_view action, std::error_code code) {
  const bool is_missing = code == std::errc::no_such_file_or_directory;
  return {is_missing ? ErrorKind::kNotFound : ErrorKind::kSystem,
          formatted("{}: cannot {}: {}", path.string(), action, code.message())};
}

FileStamp stamp_of(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    const std::error_code code = last_error();
    if (is_present(path)) throw system_failure(path, "follow the link", code);
    throw system_failure(path, "open it", code);
  }
  if (!S_ISREG(status.st_mode)) throw unsupported("{}: not a regular file", path.string());
  return stamp_from(status);
}

fs::perms permissions_of(const fs::path& path) {
  std::error_code code;
  const fs::file_status status = fs::status(path, code);
  if (code) throw system_failure(path, "examine it", code);
  return status.permissions();
}

Descriptor::Descriptor(fs::path path, Mode mode, fs::perms permissions) : path_(std::move(path)) {
  number_ = uninterrupted([&] {
    return ::open(path_.c_str(), flags_for(mode) | O_CLOEXEC, static_cast<mode_t>(permissions));
  });
  if (number_ < 0) {
    throw system_failure(path_, mode == Mode::kCreate ? "create it" : "open it", last_error());
  }
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

FileStamp Descriptor::stamp() const {
  struct stat status{};
  if (::fstat(number_, &status) != 0) throw system_failure(path_, "examine it", last_error());
  return stamp_from(status);
}

void Descriptor::read(int64_t offset, Bytes into) const {
  while (!into.empty()) {
    const ssize_t count =
        uninterrupted([&] { return ::pread(number_, into.data(), into.size(), offset); });
    if (count < 0) throw system_failure(path_, "read it", last_error());
    if (count == 0) {
      throw damaged("{}: it shrank while being read, and now ends before byte {}", path_.string(),
                    offset);
    }
    offset += count;
    into = into.subspan(count);
  }
}

void Descriptor::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        uninterrupted([&] { return ::pwrite(number_, bytes.data(), bytes.size(), offset); });
    if (count == 0) errno = ENOSPC;
    if (count <= 0) throw system_failure(path_, "write it", last_error());
    offset += count;
    bytes.remove_prefix(count);
  }
}

void Descriptor::allocate(int64_t size_bytes) const {
  // Not posix_fallocate, which falls back on writing every block.
  if (uninterrupted([&] { return ::fallocate(number_, 0, 0, size_bytes); }) == 0) return;
  if (!means_unsupported(errno) ||
      uninterrupted([&] { return ::ftruncate(number_, size_bytes); }) != 0) {
    const std::error_code code = last_error();
    throw system_failure(path_, "reserve " + human_bytes(size_bytes), code);
  }
}

void Descriptor::sync() const {
  if (uninterrupted([&] { return ::fsync(number_); }) != 0 && !means_unsupported(errno)) {
    throw system_failure(path_, "sync it", last_error());
  }
}

// Only a hint. A write that fails is reported by the sync.
void Descriptor::start_writeback() const {
  ::sync_file_range(number_, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void Descriptor::restrict_to(fs::perms permissions) const {
  struct stat status{};
  if (::fstat(number_, &status) != 0) throw system_failure(path_, "examine it", last_error());
  const mode_t wanted = status.st_mode & static_cast<mode_t>(permissions);
  // Bucket mounts give all files the same permissions, and refuse to change them.
  if (wanted != (status.st_mode & ALLPERMS)) ::fchmod(number_, wanted);
}

void Descriptor::drop_cache() const { ::posix_fadvise(number_, 0, 0, POSIX_FADV_DONTNEED); }

Descriptor::Lock Descriptor::try_lock(bool is_shared) const {
  const int operation = (is_shared ? LOCK_SH : LOCK_EX) | LOCK_NB;
  if (uninterrupted([&] { return ::flock(number_, operation); }) == 0) return Lock::kTaken;
  return errno == EWOULDBLOCK ? Lock::kBusy : Lock::kUnsupported;
}

void Descriptor::close() {
  if (::close(std::exchange(number_, -1)) != 0 && errno != EINTR) {
    throw system_failure(path_, "finish writing it", last_error());
  }
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool is_link(const fs::path& path) {
  std::error_code ignored;
  return fs::is_symlink(path, ignored);
}

bool is_same_file(const fs::path& left, const fs::path& right) {
  std::error_code ignored;
  return fs::equivalent(left, right, ignored);
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return Ancestors({&path, 1}).includes(folder);
}

Ancestors::Ancestors(std::span<const fs::path> files) {
  std::set<fs::path> seen;
  for (const fs::path& file : files) {
    std::error_code code;
    fs::path at = fs::weakly_canonical(fs::absolute(file), code);
    if (code) throw system_failure(file, "resolve it", code);
    for (; seen.insert(at).second; at = at.parent_path()) {
      struct stat status{};
      if (::stat(at.c_str(), &status) == 0) identities_.emplace(status.st_dev, status.st_ino);
    }
  }
}

bool Ancestors::includes(const fs::path& path) const {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && identities_.contains({status.st_dev, status.st_ino});
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code code;
  for (fs::directory_iterator entry(folder, code); !code && entry != fs::directory_iterator();
       entry.increment(code)) {
    names.push_back(entry->path().filename());
  }
  if (code) throw system_failure(folder, "list it", code);
  std::ranges::sort(names, natural_less);
  return names;
}

std::vector<std::string> files_below(const fs::path& root) {
  std::vector<std::string> files;
  if (!is_folder(root)) return files;
  for (const std::string& name : list_folder(root)) {
    if (is_folder(root / name) && !is_link(root / name)) {
      for (const std::string& inner : files_below(root / name))
        files.push_back(fs::path(name) / inner);
    } else {
      files.push_back(name);
    }
  }
  return files;
}

void make_folder(const fs::path& folder) {
  std::error_code code;
  do {
    fs::create_directories(folder, code);
  } while (code == std::errc::interrupted);
  if (code) throw system_failure(folder, "create the folder", code);
}

void move_file(const fs::path& from, const fs::path& to) {
  if (uninterrupted([&] { return ::rename(from.c_str(), to.c_str()); }) != 0) {
    const std::error_code code = last_error();
    throw system_failure(from, "rename it to " + to.string(), code);
  }
}

void remove_tree(const fs::path& path) {
  std::error_code code;
  fs::remove_all(path, code);
  if (code) throw system_failure(path, "remove it", code);
}

void sync_folder(const fs::path& folder) { Descriptor(folder, Descriptor::Mode::kFolder).sync(); }

void remove_empty_parents(const fs::path& root, const fs::path& name) {
  fs::path folder = name.parent_path();
  while (!folder.empty() && ::rmdir((root / folder).c_str()) == 0) folder = folder.parent_path();
}

std::error_code try_renaming(const fs::path& from, const fs::path& to) {
  const int result = uninterrupted([&] { return ::rename(from.c_str(), to.c_str()); });
  return result == 0 ? std::error_code() : last_error();
}

void refuse_url(const fs::path& path) {
  // Python's pathlib turns the two slashes into one, so a single one counts too.
  const std::string& text = path.native();
  const size_t colon = text.find(":/");
  const std::string scheme = lowercase(text.substr(0, colon));
  if (colon == std::string::npos || colon == 0 ||
      scheme.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-._:") != std::string::npos)
    return;
  // The rest of a URL may hold a password or a signature.
  throw unsupported("{}://...: it is a URL, and only local or mounted paths are read and written",
                    scheme)
      .with_hint(
          "give the path at which the store is mounted; for a local folder of that name, put ./ "
          "before it");
}

std::optional<int64_t> free_bytes_at(const fs::path& path) {
  fs::path at = fs::absolute(path);
  while (at.has_relative_path() && !is_folder(at)) at = at.parent_path();
  std::error_code code;
  const fs::space_info space = fs::space(at, code);
  // Some FUSE mounts report no capacity at all.
  if (code || space.capacity == 0) return std::nullopt;
  return static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
}

int64_t open_file_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return 256;
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, 1 << 20));
}

int usable_cores() {
  // A job on a cluster is often confined to a few of the machine's cores.
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

Activity activity_so_far() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return {std::chrono::seconds(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
              std::chrono::microseconds(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec),
          usage.ru_nvcsw, usage.ru_nivcsw};
}

}  // namespace reshard
