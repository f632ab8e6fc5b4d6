#pragma once

#include "core/checkpoint.h"

namespace reshard {

bool is_head(std::string_view name);
bool is_input_embedding(std::string_view name);
/// Only embeddings and heads are tied. Other equal tensors, such as fresh norms, are chance.
bool may_be_tied(std::string_view name);

/// Whether a config.json ties the head to the input embedding.
bool ties_head(Value config);

/// A DCP stores a tied head a second time, and only config.json tells. Zero if there is none.
int64_t numel_of_repeated_head(const Checkpoint& checkpoint);

/// transformers does not save a head that is tied to the input embedding; only config.json records
/// it. This gives the embedding that second name again.
void restore_tied_head(Checkpoint& checkpoint);

}  // namespace reshard
