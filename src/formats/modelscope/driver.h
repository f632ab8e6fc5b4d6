// ModelScope's checkpoints, with a file for each tensor-parallel rank. Its state dict is either
// bare, or lies under "module" beside the trainer's fields.
#pragma once

#include "containers/torch/file.h"
#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kModelScopeFormat{.name = "modelscope",
                                              .framework = Framework::kModelScope};

FormatDriver modelscope_driver();

// The drop-in for ModelScope's converter writes one rank's file at a time, and uses these too.

std::string modelscope_file_name(int64_t rank);
/// The same in today's GPT-MoE, which has a folder for each rank.
std::string moe_file_name(int64_t rank);
std::optional<int64_t> modelscope_rank_of(std::string_view file_name);

/// Lists the files of a folder's tensor ranks in order, without those of experts.
std::vector<std::string> modelscope_rank_files(const Folder& folder);

/// What one rank's file holds of the model.
std::vector<Parameter> modelscope_share(TorchFile& file);

/// Joins the rank files `names` of `folder`, which must be in order. `home` is the folder that may
/// have a configuration.json.
Checkpoint read_modelscope(const Location& folder, const std::vector<std::string>& names,
                           const Location& home, const ReadOptions& options);

/// One rank's state dict. Throws unless `ranks` divides the model.
std::vector<NamedTensor> modelscope_rank_weights(const Checkpoint& checkpoint, int64_t rank,
                                                 int64_t ranks);

/// Lays out the files of one rank of a GPT-MoE in `folder`. It gives none for any other model.
std::vector<Output> moe_rank_files(const Checkpoint& checkpoint, std::vector<NamedTensor> weights,
                                   int64_t rank, const Path& folder, Value fields = {});
/// Makes the checkpoint's experts be cut over the tensor ranks, or be whole on each.
void set_expert_rules(Checkpoint& checkpoint, bool are_cut);

/// A ModelScope source keeps its form. Any other source is written as bare state dicts in model/.
WritePlan write_modelscope(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
