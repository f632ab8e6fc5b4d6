// Optimizer files whose flat tensors may not be laid out as this reader takes them to be.
//
// A new release of DeepSpeed announces a new layout with a new key. Such files can be copied as
// they are, but their tensors must not be joined or cut anew.
#pragma once

#include "containers/torch/file.h"
#include "formats/deepspeed/fields.h"

namespace reshard::deepspeed {

/// Whether a key of optimizer_state_dict is one that some known release writes.
bool is_known_state_key(std::string_view key);

/// Records in `rank` the first key of one of its optimizer files that is unknown, and whose value
/// could describe a layout.
void look_for_unknown_keys(const TorchFile& file, Checkpoint& rank);

/// The refusal that such a key calls for, if there was one.
std::optional<Error> unknown_key_in(const Checkpoint& rank);

/// ZenFlow transposes matrices, and trains some columns in an optimizer that it does not save.
std::optional<Error> zenflow_in(const Settings& model_file);

/// Makes all that came from the optimizer's files unreadable, which in stage 3 includes weights.
void withhold_state(Checkpoint& rank, bool is_stage3, const Error& problem);

}  // namespace reshard::deepspeed
