#pragma once

#include "engine/ranks/process_group.h"
#include "jobs/report_json.h"
#include "options/request.h"

namespace reshard::cli {

/// Runs a command line and returns its exit status. The ranks of a process group share `merge`,
/// `convert` and `verify`; the leader does any other job alone, and only it prints a result.
int run_command(int argc, const char* const* argv, const ProcessGroup& processes = {});

/// Gives the result of a request as text that is safe to print.
std::string summary_of(const Result& result, const Request& request);

}  // namespace reshard::cli
