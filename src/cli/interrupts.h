// Lets a job clean up after Ctrl-C or a scheduler's SIGTERM, and then dies of that signal.
#pragma once

namespace reshard::cli {

/// From the first call on, signals are put off until the next one, which throws.
void throw_if_interrupted();

/// If a signal was put off, ends the process by it, as shells expect.
void die_if_interrupted();

}  // namespace reshard::cli
