// The results of jobs as text for people, safe to print.
#pragma once

#include "jobs/report_json.h"

namespace reshard::cli {

/// `with_tensors` makes the summary of an inspection list every tensor.
std::string summary_of(const Result& result, bool with_tensors);

}  // namespace reshard::cli
