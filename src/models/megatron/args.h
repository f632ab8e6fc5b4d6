// Megatron's `args`: the command line of the run, as an argparse.Namespace.
#pragma once

#include "models/decoder/architecture.h"
#include "models/megatron/names.h"
#include "models/settings.h"

namespace reshard {

/// Empty if the checkpoint has none that are Megatron's.
Settings args_of(const Checkpoint& checkpoint);

/// With None in the fields that only an installed Megatron can unpickle. They do not shape the
/// model.
Document portable_args(const Settings& args);

int64_t query_groups_in(const Settings& args);
Spelling spelling_in(const Settings& args);
/// Without padding. Unset unless the recorded size accounts for the padded one: a tokenizer that
/// is read from a file overrules it.
std::optional<int64_t> vocabulary_in(const Settings& args);

Architecture architecture_in_args(const Settings& args);

/// What Megatron checks on loading, and what --use-checkpoint-args needs to build the model.
Document args_for(const Architecture& architecture, const Anatomy& anatomy);

/// Sets fields in a copy of a Namespace.
class ArgsEditor {
 public:
  /// Starts a new one if `args` is empty.
  explicit ArgsEditor(const Document& args = {});

  Arena& arena() { return *arena_; }
  void set(std::string_view key, Value value) { fields_ = arena_->with(fields_, key, value); }
  void set_count(std::string_view key, std::optional<int64_t> count);
  void set_number(std::string_view key, std::optional<double> number);
  void set_flag(std::string_view key, bool flag) { set(key, Arena::boolean(flag)); }
  void set_text(std::string_view key, std::string_view text) { set(key, arena_->string(text)); }

  Document finish();

 private:
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  Value fields_;
};

}  // namespace reshard
