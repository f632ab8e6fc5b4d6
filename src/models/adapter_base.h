// Leaves out those tensors of a peft model's frozen base that a save of its adapter does not have.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The same for a tensor's live name and for its saved name, with wrappers or without.
std::string common_adapter_name(std::string_view name);

/// Whether this weight of `model` is the trainable tokens of a tied head. Those are the
/// embedding's, and only the live model lists them twice.
bool repeats_embedding_tokens(const std::string& name, const Checkpoint& model);
/// Goes by `save`, which is of the adapter alone. Does nothing for any other two checkpoints.
void leave_out_base_model(Checkpoint& model, const Checkpoint& save, Notes& notes);

/// A live save of the adapter alone also has the base's buffers, and the second name of a tied
/// embedding. peft neither saves nor loads those.
void leave_out_base_remnants(Checkpoint& model, Notes& notes);

}  // namespace reshard
