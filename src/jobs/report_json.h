// The results of jobs as JSON. Programs rely on these fields, so they are only ever added to.
#pragma once

#include "reshard/results.h"

namespace reshard {

std::string to_json(const JobReport& report);
std::string to_json(const Inspection& inspection, bool with_tensors, Speller speller);
std::string to_json(const Verdict& verdict, Speller speller);
std::string to_json(const Comparison& comparison, Speller speller);
std::string to_json(const Error& error);

}  // namespace reshard
