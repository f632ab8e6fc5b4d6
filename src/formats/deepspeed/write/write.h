// Writes a DeepSpeed checkpoint. The whole model is prepared and split among the model-parallel
// ranks. Each rank's parameters are then packed into flat tensors, and its files are laid out.
#pragma once

#include "formats/deepspeed/job.h"
#include "formats/deepspeed/partition.h"

namespace reshard::deepspeed {

/// Plans a folder with `latest` and one tag, which an unchanged job loads with load_checkpoint. It
/// takes the steps that are declared below.
WritePlan write_deepspeed(const Checkpoint& checkpoint, const WriteOptions& options);

/// Makes another framework's scheduler and counters the engine's, and the rest client state.
void convert_client_state(Checkpoint& model, const WriteOptions& options);

/// Decides the optimizer's groups and their order, and which parameters are trainable, frozen, tied
/// or buffers. Each trainable one gets float32 master weights. Throws if the order is unknown.
void prepare_model(Checkpoint& model, const WriteOptions& options, Notes& notes);

/// Cuts a whole model for the job's model-parallel ranks. Each rank gets its parameters with their
/// optimizer state, its groups, and the client state.
std::vector<Checkpoint> split_for(const ResumingJob& job, Checkpoint whole,
                                  const WriteOptions& options, Notes& notes);

/// One flat tensor of the job's optimizer: a group in stages 1 and 2, or a sub-group in stage 3.
struct Flat {
  size_t group = 0;
  /// The parameters in it, for each expert rank. The files use the first expert rank's names.
  std::vector<std::vector<const Parameter*>> members;
  /// The number of unused elements after each parameter.
  Dims gaps;
  Partition partition;
  /// The number of data-parallel ranks that each hold a slice of it.
  int64_t slices = 1;
};

/// Packs one model-parallel rank's parameters into flat tensors. Without `groups` and an optimizer,
/// all trainable parameters form one group. `rank` must outlive the result.
std::vector<Flat> flats_of(const Checkpoint& rank, std::vector<OptimizerGroup> groups,
                           const ResumingJob& job);

/// Lays out a *_model_states.pt file. `data_rank` matters only in stage 3.
Layout lay_out_model_file(const Checkpoint& rank, std::span<const Flat> flats,
                          const ResumingJob& job, int64_t data_rank);
/// If it has none, the model files of stage 3 are the same from data rank 1 on.
bool has_frozen_weights(const Checkpoint& rank);

/// Lays out the *_optim_states.pt file of one data-parallel rank.
Layout lay_out_optimizer_file(const Checkpoint& rank, std::span<const Flat> flats,
                              const ResumingJob& job, int64_t data_rank);

/// The files of a pipeline's layers and of an MoE's experts. Their names lack the tag folder.
std::vector<Output> layer_and_expert_files(std::span<const Checkpoint> ranks,
                                           const ResumingJob& job);

/// Takes the entries for empty groups out of the planned scheduler.pt, since DeepSpeed drops those
/// groups. The Trainer loads that file, and not the engine's copy of the scheduler.
void fit_scheduler_file(const Checkpoint& source, Plan& plan);

/// Adds a scheduler.pt with the scheduler of `model`, if a Trainer needs one and `source` has none.
void add_scheduler_file(const Checkpoint& source, const Checkpoint& model,
                        const WriteOptions& options, Plan& plan);

}  // namespace reshard::deepspeed
