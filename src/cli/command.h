#pragma once

#include "engine/ranks/process_group.h"

namespace reshard::cli {

/// Runs a command line and returns its exit status. The ranks of a process group share `merge`,
/// `convert` and `verify`; the leader does any other job alone, and only it prints a result.
int run_command(int argc, const char* const* argv, const ProcessGroup& processes = {});

}  // namespace reshard::cli
