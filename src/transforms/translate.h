// Gives a whole checkpoint the names and the layout of another framework's model.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

struct Translation {
  /// A model whose config.json describes this one, or null.
  const Checkpoint* like = nullptr;
  /// The number of tokens, for a checkpoint that does not record it.
  std::optional<int64_t> vocabulary;
  /// False if only the tensors are wanted, so that no setting has to be known for a config.json.
  bool makes_config = true;
  /// True if the writer takes something from `like`, so that it is no mistake without a
  /// translation.
  bool is_like_of_use = false;
};

/// Whether the checkpoint has Megatron's or Meta's names, which transformers cannot load.
bool has_foreign_names(const Checkpoint& checkpoint);

/// Translates Megatron's or Meta's names into those of transformers. It also makes a config.json,
/// unless the checkpoint or `like` has one that fits.
void translate_for_transformers(Checkpoint& checkpoint, const Translation& translation);

/// Translates the names of transformers, Meta or ModelScope into Megatron's local spelling. It also
/// makes the `args` that describe the model.
void translate_for_megatron(Checkpoint& checkpoint, const Translation& translation);

/// Translates any of those names into torchtitan's. They are those of its newest release, unless
/// `like` is a save of another.
void translate_for_titan(Checkpoint& checkpoint, const Translation& translation);

}  // namespace reshard
