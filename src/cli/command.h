#pragma once

#include "engine/ranks/process_group.h"
#include "jobs/report_json.h"

namespace reshard::cli {

/// Runs a command line and returns its exit status. The ranks of a process group share `merge`,
/// `convert` and `verify`; the leader does any other job alone, and only it prints a result.
int run_command(int argc, const char* const* argv, const ProcessGroup& processes = {});

/// Gives a job's result as text that is safe to print. `with_tensors` lists an inspection's
/// tensors.
std::string summary_of(const Result& result, bool with_tensors);

}  // namespace reshard::cli
