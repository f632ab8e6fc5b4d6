// ModelScope's checkpoints: a file for each tensor-parallel rank, with its state dict either bare
// or under "module" beside the trainer's fields.
#pragma once

#include "containers/torch/file.h"
#include "formats/format.h"

namespace reshard {

std::string modelscope_file_name(int64_t rank);
std::optional<int64_t> modelscope_rank_of(std::string_view file_name);

/// GPT-MoE has one for each expert.
bool is_expert_file(std::string_view file_name);
void refuse_expert_files(const Folder& folder);

/// What one rank's file holds of the model.
std::vector<Parameter> modelscope_share(TorchFile& file);

/// `names` are the rank files in `folder`, in order. `home` may have a configuration.json.
Checkpoint read_modelscope(const fs::path& folder, const std::vector<std::string>& names,
                           const fs::path& home, const ReadOptions& options);

}  // namespace reshard
