#pragma once

#include "engine/ranks/process_group.h"
#include "jobs/report_json.h"
#include "options/request.h"

namespace reshard::cli {

/// Runs a command line and returns its exit status. The ranks of a process group share `merge`,
/// `convert` and `verify`; the leader does any other job alone, and only it prints a result.
/// Without `open_store`, a command line that has a URL is handed over to the Python package.
int run_command(int argc, const char* const* argv, const ProcessGroup& processes = {},
                const StoreOpener& open_store = {});

/// If the request names a URL, replaces this process with the Python package's command, which has
/// the stores. Throws if that is not installed.
void hand_over_for_urls(const Request& request, const char* const* argv);

/// Gives the result of a request as text that is safe to print.
std::string summary_of(const Result& result, const Request& request);

}  // namespace reshard::cli
