// Preloaded into the command, this makes its system calls fail.
//
//   FAULT_CALLS   the calls to count, such as "pread pwrite"; "rename-folder" counts only the
//                 renames of folders
//   FAULT_AT      which of them fails, from 1; with a "+" also all later ones
//   FAULT         an errno; "short"; "kill"; "delay"; "none"; or "run", which first runs
//                 FAULT_COMMAND
//   FAULT_MARK    a file to create when the fault strikes
//   FAULT_DELAY   in milliseconds; 2 by default
//   FAULT_TALLY   a file that gets the number of calls, and the most that were delayed at once
//   FAULT_TRACE   a file that gets a line for each fsync and rename, with the path
#undef _FORTIFY_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

struct Tally {
  std::atomic<long> calls = 0;
  std::atomic<long> waiting = 0;
  std::atomic<long> most_waiting = 0;

  ~Tally() {
    if (FILE* file = std::fopen(setting("FAULT_TALLY").c_str(), "w")) {
      std::fprintf(file, "%ld %ld", calls.load(), most_waiting.load());
      std::fclose(file);
    }
  }
} tally;

void delay() {
  const long waiting = ++tally.waiting;
  long most = tally.most_waiting;
  while (most < waiting && !tally.most_waiting.compare_exchange_weak(most, waiting)) {
  }
  const std::string milliseconds = setting("FAULT_DELAY");
  usleep(1000 * (milliseconds.empty() ? 2 : std::stoi(milliseconds)));
  --tally.waiting;
}

void trace(const char* call, const std::filesystem::path& path) {
  if (FILE* file = std::fopen(setting("FAULT_TRACE").c_str(), "a")) {
    std::fprintf(file, "%s %s\n", call, std::filesystem::weakly_canonical(path).c_str());
    std::fclose(file);
  }
}

enum class Outcome : uint8_t { kAsUsual, kShort, kFailed };

Outcome outcome_of(const std::string& call) {
  static const std::string calls = " " + setting("FAULT_CALLS") + " ";
  static const std::string at = setting("FAULT_AT");
  static const std::string fault = setting("FAULT");
  if (calls.find(" " + call + " ") == std::string::npos) return Outcome::kAsUsual;
  const long number = ++tally.calls;
  if (at.ends_with('+') ? number < std::stol(at) : number != std::stol(at))
    return Outcome::kAsUsual;

  if (fault == "delay") delay();
  if (fault == "delay" || fault == "none") return Outcome::kAsUsual;
  syscall(SYS_mknodat, AT_FDCWD, setting("FAULT_MARK").c_str(), S_IFREG | 0644, 0);
  if (fault == "short") return Outcome::kShort;
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "run") {
    unsetenv("LD_PRELOAD");
    // NOLINTNEXTLINE(bugprone-command-processor): running the test's command is the point.
    if (std::system(setting("FAULT_COMMAND").c_str()) < 0) std::abort();
    return Outcome::kAsUsual;
  }
  errno = std::stoi(fault);
  return Outcome::kFailed;
}

template <typename Result = int, typename... Args>
Result call_real(const char* name, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(dlsym(RTLD_NEXT, name))(args...);
}

template <typename... Args>
int call(const char* name, Args... args) {
  return outcome_of(name) == Outcome::kFailed ? -1 : call_real(name, args...);
}

ssize_t transfer(const char* name, int file, const void* bytes, size_t size, off_t offset) {
  const Outcome outcome = outcome_of(name);
  if (outcome == Outcome::kFailed) return -1;
  return call_real<ssize_t>(name, file, bytes, outcome == Outcome::kShort ? (size + 1) / 2 : size,
                            offset);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return call("open", path, flags, mode);
}

/// Linux releases the descriptor even if it reports a failure.
int close(int file) {
  const int result = call_real("close", file);
  return outcome_of("close") == Outcome::kFailed ? -1 : result;
}

ssize_t pread(int file, void* bytes, size_t size, off_t offset) {
  return transfer("pread", file, bytes, size, offset);
}
ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  return transfer("pwrite", file, bytes, size, offset);
}
int fallocate(int file, int mode, off_t offset, off_t size) {
  return call("fallocate", file, mode, offset, size);
}
int fsync(int file) {
  trace("fsync", "/proc/self/fd/" + std::to_string(file));
  return call("fsync", file);
}
int flock(int file, int operation) noexcept { return call("flock", file, operation); }
int mkdir(const char* path, mode_t mode) noexcept { return call("mkdir", path, mode); }
int rename(const char* from, const char* to) noexcept {
  trace("rename", to);
  struct stat status{};
  const bool is_folder = lstat(from, &status) == 0 && S_ISDIR(status.st_mode);
  return is_folder && outcome_of("rename-folder") == Outcome::kFailed ? -1
                                                                      : call("rename", from, to);
}
int remove(const char* path) noexcept { return call("remove", path); }
int unlinkat(int folder, const char* name, int flags) noexcept {
  return call("unlinkat", folder, name, flags);
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
