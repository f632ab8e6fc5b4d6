// The results of jobs as JSON. Programs rely on these fields, so they are only ever added to.
#pragma once

#include "jobs/diff/diff.h"
#include "jobs/inspect/inspect.h"
#include "jobs/output/job.h"
#include "jobs/verify/verify.h"

namespace reshard {

std::string to_json(const JobReport& report);
std::string to_json(const Inspection& inspection, bool with_tensors);
std::string to_json(const Verdict& verdict);
std::string to_json(const Comparison& comparison);
std::string to_json(const Error& error);

std::string_view name_of(Problem::Kind kind);

}  // namespace reshard
