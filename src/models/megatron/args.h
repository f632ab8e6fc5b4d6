// Megatron's `args`: the command line of the run, as an argparse.Namespace.
#pragma once

#include "models/megatron/spelling.h"
#include "state/settings.h"

namespace reshard {

/// The factor of Llama 3's scaling that Megatron's model uses unless it is given another.
inline constexpr double kDefaultRopeScaling = 8;
/// A flag of our own among the args. It says that the model did get their `rope_scaling_factor`.
inline constexpr std::string_view kRopeFactorRanKey = "reshard_rope_scaling_factor_ran";

/// The key in Checkpoint::templates that marks `args` as made by a translation.
inline constexpr const char* kMadeArgsTemplate = "made_args";
/// Settings of our own among the args, for what Megatron-Bridge's classes for Gemma compute.
inline constexpr std::string_view kScalesEmbeddingsKey = "reshard_scales_embeddings";
inline constexpr std::string_view kLocalRotaryBaseKey = "reshard_local_rotary_base";
inline constexpr std::string_view kLinearRopeScalingKey = "reshard_linear_rope_scaling";

/// Gives the checkpoint's `args`. They are empty if it has none, or if they are not Megatron's.
Settings args_of(const Checkpoint& checkpoint);

/// Gives `args` with None in the fields that only an installed Megatron can unpickle. Those fields
/// do not shape the model.
Document portable_args(const Settings& args);

/// Gives the letters of a hybrid's main layers, with a '|' between any stages. It is empty for any
/// other model.
std::string_view hybrid_pattern_in(const Settings& args);
int64_t query_groups_in(const Settings& args);
Spelling spelling_in(const Settings& args);
/// Gives the number of tokens. It is unset unless the recorded number accounts for the padded one,
/// since a tokenizer that is read from a file overrules the setting.
std::optional<int64_t> vocabulary_in(const Settings& args);

/// Marks the parameters that a job with these args leaves out of its optimizer.
void mark_frozen(std::span<Parameter> parameters, const Settings& args);

/// Gives the setting under which the job kept weights in 8 or 4 bits, or nothing if it did not.
std::string_view quantizing_setting(const Settings& args);
/// Whether the job kept this weight in 8 or 4 bits. What it saved is then a much coarser copy of
/// the master weights. `first_layer` is added to the layer's number in the name.
bool was_quantized(const Settings& args, const std::string& name, int64_t first_layer = 0);

/// Sets fields in a copy of `args`.
class ArgsEditor {
 public:
  /// Starts a new Namespace if `args` is empty.
  explicit ArgsEditor(const Document& args = {}) : fields_(arena_->retain(args)) {}

  Arena& arena() { return *arena_; }
  void set(std::string_view key, Value value) { fields_ = arena_->with(fields_, key, value); }
  void set_count(std::string_view key, std::optional<int64_t> count) {
    set(key, count ? arena_->integer(*count) : Value());
  }
  void set_number(std::string_view key, std::optional<double> number) {
    set(key, number ? arena_->real(*number) : Value());
  }
  void set_flag(std::string_view key, bool flag) { set(key, Arena::boolean(flag)); }
  void set_text(std::string_view key, std::string_view text) { set(key, arena_->string(text)); }

  Document finish();

 private:
  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  Value fields_;
};

}  // namespace reshard
