// What the machine offers to this process, and how busy the process is.
#pragma once

#include <chrono>
#include <cstdint>

namespace reshard {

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
