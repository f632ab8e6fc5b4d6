// A Checkpoint as the trees that PyTorch's training code saves and loads: the inverse of
// assemble.h.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The model's state dict under `root`, with the modules' extra state.
StateDict model_tree(const Checkpoint& checkpoint, const KeyPath& root);

/// The optimizer's state dict under `root`, keyed by its parameters' names. Requires an optimizer.
StateDict optimizer_tree(const Checkpoint& checkpoint, const KeyPath& root, bool flattened = false);

/// The same for a job that resumes from `format`. If that is the source's, the job will ask for
/// the state as it spelled it.
StateDict resumable_optimizer_tree(const Checkpoint& checkpoint, const KeyPath& root,
                                   const FormatInfo& format);

/// The hint for an optimizer without names. It tells how to give it names, if that is possible.
Message suggest_model_order(const Optimizer& optimizer, const Message& otherwise);

/// Throws unless the optimizer's state can be given to parameters by name.
void require_named_optimizer(const Checkpoint& checkpoint);

/// What belongs to neither: the scheduler, counters, the data loader.
StateDict other_state(const Checkpoint& checkpoint);

/// Takes the learning rate scheduler out of such state, with paths from its own root.
StateDict extract_scheduler(StateDict& leaves);

/// The items in which a DCP saves such a tree. A job asks for each plain value by the
/// key that it saved it under, so a source that is a DCP keeps its own items.
StateDict as_dcp_items(const StateDict& leaves, const Checkpoint& checkpoint);
/// Where one tree with all of these has its weights and its optimizer. A DCP keeps its own keys,
/// since the job that saved it will ask for those.
struct TreeKeys {
  KeyPath weights{{"model"}};
  KeyPath optimizer{{"optimizer"}};

  static TreeKeys of(const Checkpoint& checkpoint);
};

}  // namespace reshard
