// The results of jobs as JSON. Programs rely on these fields, so they are only ever added to.
#pragma once

#include "jobs/inspect.h"
#include "jobs/job.h"

namespace reshard {

std::string to_json(const JobReport& report);
std::string to_json(const Inspection& inspection, bool with_tensors);
std::string to_json(const Error& error);

}  // namespace reshard
