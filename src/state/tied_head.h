// Many models use one weight as both their input embedding and their output head.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

bool is_head(std::string_view name);
bool is_input_embedding(std::string_view name);
/// Whether `name` is that of an embedding or a head. Only those are ever tied; other tensors, such
/// as untrained norms, are equal only by chance.
bool may_be_tied(std::string_view name);

/// Whether a config.json ties the head to the input embedding.
bool ties_head(Value config);

/// The number of elements in a head that config.json ties to the embedding, but that is stored a
/// second time, as in a DCP. Zero if there is no such head.
int64_t numel_of_repeated_head(const Checkpoint& checkpoint);

/// transformers does not save a head that is tied to the input embedding; only config.json records
/// it. This gives the embedding that second name again.
void restore_tied_head(Checkpoint& checkpoint);

}  // namespace reshard
