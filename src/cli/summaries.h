// The results of jobs as text for people, safe to print.
#pragma once

#include "jobs/diff/diff.h"
#include "jobs/inspect/inspect.h"
#include "jobs/output/job.h"
#include "jobs/verify/verify.h"

namespace reshard::cli {

std::string summary_of(const JobReport& report);
std::string summary_of(const Verdict& verdict);
std::string summary_of(const Comparison& comparison);
std::string summary_of(const Inspection& inspection, bool with_tensors);

}  // namespace reshard::cli
