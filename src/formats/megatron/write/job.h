// Makes a checkpoint follow a save of the Megatron job that is to load it.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// The save of the new job, if --like names one.
const Checkpoint* job_in(const WriteOptions& options);

/// Gives the parameters the names and the order of the job's. It does nothing and returns false if
/// the job lacks one of them.
bool take_names_of(const Checkpoint& job, Checkpoint& model);

/// Warns of each of the job's weights that the model lacks, since Megatron may leave those random.
void warn_of_unloaded_weights(const Checkpoint& job, Checkpoint& model);

/// Gives each parameter the number of its group as a scalar of its state. A translation then
/// refuses to fuse parameters of different groups.
void mark_groups(Checkpoint& source);

/// Turns another framework's Adam into the job's. The model must have Megatron's names. It gets the
/// job's groups, scheduler, precision, degrees and args, and keeps its own moments, betas and step.
void join_job(const Checkpoint& job, Checkpoint& model);

}  // namespace reshard
