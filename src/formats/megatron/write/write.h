// Writes a Megatron run folder with one iteration, from a model that has Megatron's names.
#pragma once

#include "formats/driver.h"
#include "formats/megatron/grid.h"
#include "models/megatron/args.h"
#include "models/megatron/names.h"

namespace reshard {

WritePlan write_megatron_torch(const Checkpoint& checkpoint, const WriteOptions& options);
WritePlan write_megatron_dist(const Checkpoint& checkpoint, const WriteOptions& options);
WritePlan write_megatron_bridge(const Checkpoint& checkpoint, const WriteOptions& options);

/// A model that is ready for either writer. It has the names that the format stores, a padded
/// vocabulary, and `args` that describe the new job.
struct MegatronTarget {
  Checkpoint model;
  Grid grid;
  Spelling spelling = Spelling::kLocal;
  /// Whether each rank has just the tensors that it had in a source of the same format and release.
  bool has_saved_layout = false;
};

/// Throws if the degrees do not divide the model, or if Megatron could not resume the optimizer.
MegatronTarget prepare_for_megatron(Checkpoint source, const WriteOptions& options, bool is_dist,
                                    Notes& notes);

/// Adds the tensors and the common state of torch_dist to `result`, in the folder of an iteration.
void plan_torch_dist(const MegatronTarget& target, const WriteOptions& options,
                     const std::string& iteration, WritePlan& result);

/// The degrees to write for. One that was not asked for is that of a Megatron source, or else 1.
Grid target_grid(const Checkpoint& source, const ModelParallel& asked);

/// Throws unless the grid's degrees divide the model. The error lists degrees that would. `is_cut`
/// says whether the writer cuts the tensors, in which case each of them needs a partition rule.
void require_fit(const Checkpoint& model, const Grid& grid, bool is_cut, Notes& notes);

/// Sets the degrees in `args`, and the stages' layers unless those are the same as in `source`.
void record_in_args(const Grid& grid, const Checkpoint& source, ArgsEditor& args);

}  // namespace reshard
