// Reads a DeepSpeed tag folder. Data parallelism is undone first, for each model-parallel rank by
// itself, and then those ranks are joined.
#pragma once

#include "containers/torch/file.h"
#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/files.h"

namespace reshard::deepspeed {

/// Reads a whole checkpoint, by the steps that are declared below.
Checkpoint read_tag_folder(const Folder& folder, const ReadOptions& options);

/// Reads what one model-parallel rank saved. `first` is the model file of rank 0, which alone lists
/// the tied weights. A pipeline's parameters still lack their weights, and those of a Universal
/// checkpoint their optimizer state.
Checkpoint read_model_rank(const TagFolder& tag, int64_t model_rank, const TorchFile& first,
                           bool reads_state);

/// Joins the optimizer files of one model-parallel rank, and gives `rank` the optimizer's groups.
/// Returns the trainable parameters with their optimizer names, master weights and slots.
std::vector<Parameter> read_zero_state(const TagFolder& tag, int64_t model_rank, Checkpoint& rank);

/// Turns param_groups that list flat tensors into groups that list parameters, in the optimizer's
/// own order. `obeys_round_robin` is false for an optimizer that ignores round_robin_gradients.
Optimizer groups_for(const Document& param_groups, const Settings& model_file,
                     bool obeys_round_robin);

/// The groups of a checkpoint whose optimizer was not read, with members but without settings.
/// The result is empty if the model file does not determine them.
std::vector<OptimizerGroup> bare_groups_of(const Checkpoint& save);

/// Reads a pipeline's layer files, and names each weight "<layer>.<key>". A weight goes to the
/// stage whose optimizer has that name. Frozen weights, tied ones and buffers go to the first.
void add_layer_weights(const TagFolder& tag, int64_t tensor_ranks, std::span<Checkpoint> ranks);

/// Undoes tensor and pipeline parallelism: gives `whole` the parameters and the groups of `ranks`.
/// `whole` must already have the first rank's templates.
void join_model_ranks(std::span<const Checkpoint> ranks, int64_t tensor_ranks, Checkpoint& whole);

/// In a joined pipeline, gives the state of each tied module to the layers that use that module.
void match_tied_layers(Checkpoint& checkpoint);

/// Gives each rank of a Universal checkpoint its groups and its optimizer's other settings.
void add_universal_groups(const TagFolder& tag, std::span<Checkpoint> ranks);

/// Gives the joined model of a Universal checkpoint the weights that its model files lack. With
/// `reads_state`, it also gets its master weights and slots.
void add_universal_state(const TagFolder& tag, bool reads_state, Checkpoint& whole);

/// Reads the optimizer of a run without ZeRO. It lies in the model file, and is keyed by position.
void add_stage0_optimizer(const TagFolder& tag, const PartsToRead& parts, Checkpoint& checkpoint);

}  // namespace reshard::deepspeed
