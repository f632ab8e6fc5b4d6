// The results of jobs as JSON. Programs rely on these fields, so they are only ever added to.
#pragma once

#include "reshard/results.h"

namespace reshard {

/// What any of the verbs returns.
using Result = std::variant<JobReport, Inspection, Verdict, Comparison>;

/// `with_tensors` adds a list of all tensors, and requires that the result is an Inspection.
std::string to_json(const Result& result, Speller speller, bool with_tensors = false);
std::string to_json(const Error& error);

}  // namespace reshard
