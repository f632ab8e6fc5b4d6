// Finds out which of transformers' classes a checkpoint holds, and gives it that class's live
// names.
#pragma once

#include "models/transformers/spelling.h"

namespace reshard::transformers {

/// A checkpoint's parameters as a live model has them.
struct LiveModel {
  Model model;
  /// They have no wrappers in their names, and a tied weight has all of its names.
  std::vector<Parameter> parameters;
  /// How the checkpoint spells them.
  Spelling spelling;
  /// The names that the checkpoint lacks, and that the config ties to others.
  std::vector<std::string> restored;
  /// Whether the tensors are those of this class's head, and of no other.
  bool is_certain = false;
  /// Whether the config names a class that transformers lacks, such as the user's own subclass.
  bool is_of_own_class = false;
};

/// The config.json that describes a checkpoint: one that was made for it, its own, or that of
/// `like`, which may be null. The settings are empty if there is none.
Settings config_of(const Checkpoint& checkpoint, const Checkpoint* like = nullptr);

/// The number of tokens that a config.json gives its language model.
std::optional<int64_t> vocabulary_size_in(const Settings& config);

/// Whether a config names a model class of its own, whose names follow no table.
bool has_remote_code(const Settings& config);

/// A note on why a model cannot be respelled, or "" if it can.
std::string why_names_stay(const Settings& config, bool is_in_table);

/// Whether this is a constant that older releases saved, and that transformers now ignores.
bool is_retired_buffer(const NamedTensor& weight);

/// The class that a config names first in `architectures`, or "".
std::string_view stated_class(const Settings& config);

/// Gives nothing for a PEFT adapter, and for a `model_type` that the table lacks.
///
/// A run often has the config of the model that it started from. So the class that the config names
/// is taken only if no other class of its type fits the head better.
std::optional<LiveModel> live_model_of(const Checkpoint& checkpoint, const Settings& config);

/// For two spellings of one model without a config, gives a config with only a `model_type`. It is
/// empty unless the types that explain both checkpoints all arrange the tensors alike.
Settings config_that_explains(const Checkpoint& one, const Checkpoint& other);

/// Throws an error that lists the layers and the experts that the config counts, and that `live`
/// lacks. What the user's filters have left out of `checkpoint` is not missed.
void require_nothing_lost(const Checkpoint& checkpoint, const LiveModel& live);
/// Throws if a run has trained layers that its config would make transformers pass over.
void require_no_further_layers(const Checkpoint& checkpoint, const LiveModel& live);

}  // namespace reshard::transformers
