// What a training run saved, free of its layout. Every reader makes one and every writer takes one.
#pragma once

#include "base/location.h"
#include "base/note.h"
#include "core/partition.h"
#include "core/state_dict.h"
#include "reshard/results.h"

namespace reshard {

/// One entry of the model's state dict, and what the optimizer keeps for it, all in full shape.
struct Parameter {
  enum class Kind : uint8_t { kUnknown, kTrainable, kFrozen, kBuffer };

  /// The name in the model's state dict. Empty if only the optimizer knows the parameter.
  std::string name;
  /// The name in the optimizer, or empty if that lacks the parameter. With LoRA and pipelines it
  /// differs from `name`. If the optimizer recorded no names, it may be a position.
  std::string optimizer_name;
  Kind kind = Kind::kUnknown;
  /// The weight in the dtype that the model ran in. Tied parameters share one Tensor.
  std::optional<Tensor> weight;
  /// The optimizer's float32 copy, where it keeps one.
  std::optional<Tensor> master;
  /// The optimizer's state for the parameter, such as "exp_avg" and "step".
  std::vector<NamedTensor> slots;
};

struct OptimizerGroup {
  /// A dict of the learning rate and the other settings, without "params".
  Document settings;
  /// The optimizer names of its parameters, in the optimizer's order.
  std::vector<std::string> members;
};

struct Optimizer {
  std::vector<OptimizerGroup> groups;
  /// False if the names are only positions, which other frameworks cannot use.
  bool has_names = true;
  /// Set if the optimizer has no names, but OptimizerOrder::kModel would give it some.
  bool fits_model_order = false;
  /// Whether it was saved with flatten_optimizer_state_dict, as torchtitan does.
  bool is_flattened = false;
  /// Whether each setting of each group was a leaf of its own, as in a DCP from torch 2.4 on.
  bool has_item_per_setting = false;
  /// The optimizer's leaves below its root, just as saved. Empty once anything has been changed.
  StateDict as_saved;
  /// Whether `as_saved` is nested and keyed by the parameters' names.
  bool was_saved_by_name = false;
};

/// Whose conventions a checkpoint follows in its names, its optimizer and its scheduler.
enum class Framework : uint8_t {
  kPyTorch,
  kTransformers,
  kDeepSpeed,
  kMegatron,
  kModelScope,
  kMeta
};

/// What a driver declares about a format. Code outside the driver goes by these facts, and uses
/// the name only to show it.
struct FormatInfo {
  std::string_view name;
  Framework framework = Framework::kPyTorch;
  /// Whether a job loads the format by the very names it saved, with wrappers like "_orig_mod.".
  bool keeps_wrappers = false;
  /// Whether the format holds a job's whole tree, from which the job asks for each item by key.
  bool is_one_tree = false;
  /// Whether accelerate saves the format. It numbers models, and gives the scheduler its own file.
  bool is_of_accelerate = false;

  bool operator==(const FormatInfo&) const = default;
};

/// Where a checkpoint was read from, and how it was laid out there.
struct Origin {
  FormatInfo format;
  /// The format and its variant, described for people.
  std::string detail;
  Location path;
  /// The parent folder, if the run's config and tokenizer are there.
  Location home;
  /// The file in that folder that names the latest checkpoint, if there is one.
  Location pointer;
  /// The number of processes that wrote files.
  int64_t ranks = 1;
  /// Set if nothing in the files shows that there were no further ranks.
  bool may_lack_ranks = false;
  Degrees degrees;
  /// How many layers each pipeline stage had, virtual ones included, in the order of the layers.
  Dims stage_layers;
  /// Whether the tensors were joined from several tensor-parallel ranks. Those ranks had to agree
  /// on every tensor that has no partition rule.
  bool was_joined_by_rules = false;
  /// Whether the weights are in the model's order, and not sorted or listed as ranks reported them.
  bool has_model_order = false;
  /// Whether "lm_head.weight" is not stored, but was added since config.json ties it.
  bool has_restored_head = false;
  /// Whether the user has changed names, other than by removing wrappers.
  bool was_renamed = false;
  /// Which model was read, where accelerate saved several.
  int64_t model_index = 0;
  /// Where the weights and the optimizer lay in the saved tree, which a job that resumes expects.
  KeyPath weights_key;
  std::optional<KeyPath> optimizer_key;
  std::vector<Location> files;
  /// Files of the checkpoint that may not have been read. No output may replace these either.
  std::vector<Location> unread_files;
  /// The one torch.save file that holds the whole model, if there is one. Its other subtrees can
  /// then be picked by their keys.
  Location tree_file;
  /// Faults that only the format's driver can detect. Damage stops every job that uses the tensors.
  /// Flaws stop nothing, and only `verify` reports them.
  std::vector<Error> damage;
  std::vector<Error> flaws;
};

struct Checkpoint {
  /// The parameters and buffers, in the framework's order.
  std::vector<Parameter> parameters;
  /// The weights that the user's filters have left out, under the names that they would have had.
  std::vector<NamedTensor> left_out;
  /// The weights that came from a base model, whose names the user's renamings are not meant for.
  std::set<std::string> final_names;
  /// Unset if no optimizer was saved, or if the job did not ask for it.
  std::optional<Optimizer> optimizer;
  /// Whatever else was saved with the tensors: scheduler, counters, RNG state, arguments.
  StateDict extras;
  /// Files beside the tensors: config, tokenizer, trainer state.
  std::vector<Location> side_files;
  /// The folders beside the tensors that are no part of any checkpoint.
  std::vector<Location> side_folders;
  /// The `__metadata__` of its safetensors files.
  std::map<std::string, std::string> metadata;
  /// The step counters of each optimizer that was saved in the same tree as anything that is read.
  /// They are here even if the optimizer is not wanted, since they tell which save a file is from.
  std::vector<std::vector<Tensor>> step_counters;
  /// A config.json for transformers that a transform has made or changed. It stands for any file
  /// of that name among the side files.
  std::optional<Document> config;
  /// What that translation has added to the weights of some norms, by their new names.
  std::map<std::string, float> recentred_norms;
  /// The user's partition rules and the reader's own, which come before the built-in ones.
  std::vector<Rule> rules;
  /// Trees as the source saved them, for a writer of the same format to start from.
  std::map<std::string, Document> templates;
  /// Each model-parallel rank's share, if the ranks were not joined. The other fields are then
  /// those of the first rank.
  std::vector<Checkpoint> model_ranks;
  std::optional<int64_t> step;
  /// The settings of the run that the user has said to be harmless.
  std::vector<std::string> ignored_settings;
  Origin origin;
  /// What the reader chose, left out or could not rule out.
  Notes notes;

  std::optional<Location> side_file(std::string_view name) const;
  /// The top-level extra with this key, unless it is a tensor.
  std::optional<Document> extra(std::string_view key) const;
  void set_extra(std::string_view key, Document value);

  std::vector<NamedTensor> weights() const;
  /// Each parameter's master copy, or its weight if it has none. A master copy is also listed under
  /// its optimizer name if that differs. Empty if no parameter has a master copy.
  std::vector<NamedTensor> master_weights() const;
  /// All optimizer slots, under the names that `slot_name` gives.
  std::vector<NamedTensor> optimizer_state() const;
};

inline std::string slot_name(std::string_view parameter, std::string_view slot) {
  return formatted("state.{}.{}", parameter, slot);
}

}  // namespace reshard
