// A pipeline keeps its weights in a file for each layer, whichever stage has that.
#pragma once

#include "formats/deepspeed/fields.h"
#include "formats/deepspeed/files.h"

namespace reshard::deepspeed {

/// Gives the model-parallel `ranks` their weights, as "<layer>.<key>". Those that no optimizer
/// names so, being frozen, tied or buffers, go to the first stage.
void add_layer_weights(const TagFolder& tag, int64_t tensor_ranks, std::span<Checkpoint> ranks);

/// In a joined pipeline, gives the state of each tied module to the layers that are that module.
void match_tied_layers(Checkpoint& checkpoint);

}  // namespace reshard::deepspeed
