// Writes the dialect of DCP that every torch from 2.0 on loads.
#pragma once

#include "core/plan.h"
#include "core/state_dict.h"

namespace reshard {

/// Makes each container without tensors one leaf, as torch flattened up to 2.3. Later versions fall
/// back on that form, and it does not tie the file to one version's list of hyperparameters.
StateDict with_plain_containers_whole(const StateDict& leaves);

/// Plans a DCP with an item for each leaf. Tensors are cut by rows as FSDP would for `ranks`. The
/// files' names start with `prefix`, and the metadata come last.
std::vector<Output> plan_dcp(const StateDict& leaves, int64_t ranks, const std::string& prefix);

/// Appends one item, a torch.save of the tensor alone.
void append_dcp_item(Layout& layout, const Tensor& tensor, std::string_view name);

}  // namespace reshard
