#include "cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/formatted.h"
#include "base/text.h"

namespace reshard::cli {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr milliseconds kBarInterval{100};
constexpr seconds kLogInterval{10};
constexpr const char* kEraseLine = "\r\x1b[K";

bool can_draw() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

int64_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_time(double total_seconds) {
  const auto whole = static_cast<int64_t>(std::min(total_seconds + 0.5, 1e9));
  if (whole < 3600) return formatted("{}:{:02}", whole / 60, whole % 60);
  return formatted("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string figures(int64_t done_bytes, int64_t total_bytes, double elapsed_seconds) {
  const auto done = static_cast<double>(done_bytes);
  const auto total = static_cast<double>(total_bytes);
  const double rate = done / elapsed_seconds;
  return formatted("{:3.0f}%  {} of {}  {}/s  {} left", 100 * done / total, human_bytes(done_bytes),
                   human_bytes(total_bytes), human_bytes(static_cast<int64_t>(rate)),
                   done_bytes > 0 ? clock_time((total - done) / rate) : "-:--");
}

}  // namespace

Progress::Progress(bool quiet) : quiet_(quiet), is_terminal_(can_draw()) {}

void Progress::note(const std::string& text) {
  if (quiet_) return;
  erase_bar();
  std::fputs(formatted("{}\n", printable(text)).c_str(), stderr);
}

void Progress::update(int64_t done_bytes, int64_t total_bytes) {
  const Clock::time_point now = Clock::now();
  if (quiet_ || total_bytes == 0 ||
      now - last_shown_ < (is_terminal_ ? kBarInterval : kLogInterval))
    return;
  last_shown_ = now;
  std::string line =
      figures(done_bytes, total_bytes, std::chrono::duration<double>(now - start_).count());
  if (!is_terminal_) {
    note(line);
    return;
  }
  constexpr int64_t kRoomForFigures = 56;
  const int64_t columns = terminal_columns();
  const int64_t width = std::min<int64_t>(columns - kRoomForFigures, 40);
  const auto filled =
      static_cast<int64_t>(static_cast<double>(width) * static_cast<double>(done_bytes) /
                           static_cast<double>(total_bytes));
  if (width >= 10) line.insert(0, formatted("[{:<{}}] ", std::string(filled, '='), width));
  std::fputs((kEraseLine + line.substr(0, columns - 1)).c_str(), stderr);
  has_bar_ = true;
}

void Progress::erase_bar() noexcept {
  if (has_bar_) std::fputs(kEraseLine, stderr);
  has_bar_ = false;
}

}  // namespace reshard::cli
