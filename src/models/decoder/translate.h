// Gives a whole checkpoint the names and the layout of another framework's model.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

struct Translation {
  /// A model whose config.json describes this one. May be null.
  const Checkpoint* like = nullptr;
  /// Without padding, where nothing records it.
  std::optional<int64_t> vocabulary;
  /// False if only the tensors are wanted, so that no setting has to be known for a config.json.
  bool makes_config = true;
};

/// Whether it has Megatron's or Meta's names.
bool has_foreign_names(const Checkpoint& checkpoint);

/// From those. Sets the checkpoint's config, unless there is one that fits.
void translate_for_transformers(Checkpoint& checkpoint, const Translation& translation);

/// From transformers', Meta's or ModelScope's, into the local spelling. Adds `args`.
void translate_for_megatron(Checkpoint& checkpoint, const Translation& translation);

}  // namespace reshard
