// What lies between reading and writing: giving a checkpoint the form that the target's models
// have.
#pragma once

#include "formats/format.h"
#include "jobs/output/job.h"

namespace reshard {

void adapt_to(Format format, Checkpoint& source, const WriteOptions& options, Job& job);

}  // namespace reshard
