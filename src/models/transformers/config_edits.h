// Changes to a config.json that follow from changes to the weights. Each returns an edited copy.
#pragma once

#include "core/value.h"

namespace reshard::transformers {

/// Sets `tie_word_embeddings` to false. `section` is a path that ends in a dot, or is empty. Throws
/// if that would also change what the model computes. `where` names the config for that error.
Value with_untied_head(Arena& arena, Value config, std::string_view section,
                       std::string_view where);

/// Sets the language model's `vocab_size`, and its copies that are `old_size`. Returns `config`
/// itself if nothing has to change.
Value with_vocabulary(Arena& arena, Value config, int64_t old_size, int64_t new_size);

}  // namespace reshard::transformers
