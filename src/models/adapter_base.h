// Leaves out those tensors of a peft model's frozen base that a save of its adapter does not have.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Gives one name for a tensor, whether it has its live name or its saved one, and whatever wraps
/// it.
std::string common_adapter_name(std::string_view name);

/// Whether this weight of `model` is the trainable tokens of a tied head. Those are the
/// embedding's, and only the live model lists them twice.
bool repeats_embedding_tokens(const std::string& name, const Checkpoint& model);

/// If `model` is a whole peft run and `save` holds only its adapter, removes the tensors of the
/// base that `save` lacks. It does nothing for any other two checkpoints.
void leave_out_base_model(Checkpoint& model, const Checkpoint& save, Notes& notes);

/// Removes what a live save of an adapter has of the base: its buffers, and the second name of a
/// tied embedding. peft neither saves nor loads those.
void leave_out_base_remnants(Checkpoint& model, Notes& notes);

}  // namespace reshard
