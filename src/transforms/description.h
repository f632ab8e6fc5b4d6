// Works out which model a checkpoint holds, from the run's own settings and from config.json.
#pragma once

#include "models/blocks/architecture.h"
#include "state/settings.h"
#include "transforms/translate.h"

namespace reshard {

struct Description {
  Architecture model;
  /// transformers' own description of the model, if there is one.
  std::optional<Settings> config;
  /// The number of tokens that the run itself has recorded.
  std::optional<int64_t> recorded_vocabulary;
};

/// Throws if nothing describes the model, if two descriptions disagree, or if a setting cannot be
/// translated. A config.json of the checkpoint's own that does not fit is taken off its side files.
Description describe_model(Checkpoint& checkpoint, const Translation& translation);

/// Cuts Megatron's padding off the embedding and the head, which must have their common names.
/// `is_padded` says whether the source may have any, and `given` is the user's number of tokens.
void cut_padding(Checkpoint& checkpoint, const Description& description, bool is_padded,
                 std::optional<int64_t> given);

}  // namespace reshard
