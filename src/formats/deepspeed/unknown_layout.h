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

/// The error for the key that `look_for_unknown_keys` has recorded, if it has recorded one.
std::optional<Error> unknown_key_in(const Checkpoint& rank);

/// The error for a run that uses ZenFlow, if this one does. ZenFlow transposes matrices, and trains
/// some columns in an optimizer that it does not save.
std::optional<Error> zenflow_in(const Settings& model_file);

}  // namespace reshard::deepspeed
