#include "cli/interrupts.h"

#include <atomic>
#include <csignal>

#include "reshard/error.h"

namespace reshard::cli {
namespace {

std::atomic<int> received_signal = 0;

void put_off_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    // What nohup ignores stays ignored.
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) continue;
    action.sa_handler = [](int received) { received_signal = received; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);  // A second one kills at once.
    sigaction(number, &action, nullptr);
  }
}

}  // namespace

void throw_if_interrupted() {
  [[maybe_unused]] static const bool are_put_off = (put_off_signals(), true);
  if (received_signal != 0)
    throw Error(ErrorKind::kCancelled, "interrupted; there is no new output");
}

void die_if_interrupted() {
  if (received_signal != 0) std::raise(received_signal);
}

}  // namespace reshard::cli
