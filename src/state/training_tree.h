// Turns a Checkpoint into the trees that PyTorch's training code saves and loads. This is the
// inverse of assemble.h.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The model's state dict under `root`, with the modules' extra state.
StateDict model_tree(const Checkpoint& checkpoint, const KeyPath& root);

/// The optimizer's state dict under `root`, keyed by its parameters' names or, if it has none, by
/// their positions. Requires an optimizer.
StateDict optimizer_tree(const Checkpoint& checkpoint, const KeyPath& root, bool flattened = false);

/// The optimizer's state dict for a job that resumes from `format`. If that is the source's format,
/// the keys stay as they were saved, since the job will ask for those.
StateDict resumable_optimizer_tree(const Checkpoint& checkpoint, const KeyPath& root,
                                   const FormatInfo& format);

/// The hint for an optimizer without names. It suggests the option that would name the state, if
/// that can work, and then gives `otherwise`.
Message suggest_model_order(const Optimizer& optimizer, const Message& otherwise);

/// Throws unless the optimizer's state can be given to parameters by name.
void require_named_optimizer(const Checkpoint& checkpoint);

/// What belongs to neither the model nor the optimizer: the scheduler, counters, the data loader.
StateDict other_state(const Checkpoint& checkpoint);

/// Moves the scheduler out of the result of `other_state`. Its paths then start at its own root.
StateDict extract_scheduler(StateDict& leaves);

/// Splits a tree into the items that a DCP saves. A job asks for each plain value by the key that
/// it saved it under, so a source that is a DCP keeps its own items.
StateDict as_dcp_items(const StateDict& leaves, const Checkpoint& checkpoint);

/// Where the weights and the optimizer lie in a tree that holds both. A source that is a DCP keeps
/// its own keys, since the job that saved it will ask for those.
struct TreeKeys {
  KeyPath weights{{"model"}};
  KeyPath optimizer{{"optimizer"}};

  static TreeKeys of(const Checkpoint& checkpoint);
};

}  // namespace reshard
