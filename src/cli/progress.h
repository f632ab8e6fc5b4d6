// Notes and progress on standard error: a bar on a terminal, an occasional plain line in a log.
#pragma once

#include <chrono>
#include <string>

namespace reshard::cli {

class Progress {
 public:
  explicit Progress(bool quiet);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { erase_bar(); }

  void note(const std::string& text);
  void update(int64_t done_bytes, int64_t total_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void erase_bar() noexcept;

  bool quiet_;
  bool is_terminal_;
  bool has_bar_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_shown_ = start_;
};

}  // namespace reshard::cli
