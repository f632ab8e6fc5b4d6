// What transformers does with each of its models when it saves and loads them.
//
// A model has two spellings. Its live names are those of `state_dict()`, which a training job
// saves. Its names in files are those of `save_pretrained`, which vLLM and llama.cpp read.
//
// The facts are in table.inc. scripts/transformers_table gets them from the pinned release, by
// building each class and watching it save. In a name, '#' stands for any number.
#pragma once

#include "core/value.h"

namespace reshard::transformers {

using Texts = std::vector<std::string_view>;

/// One module or tensor in both spellings. The rest of a name stays as it is.
struct Rename {
  std::string_view live;
  std::string_view file;
};

/// Live tensors that the files have in another shape, such as a layer's experts.
struct Fusion {
  Texts live;
  /// For a stack, the last '#' in each of these numbers the pieces.
  Texts files;
  /// What loading does to the files' tensors, in order. fusions.h lists the steps.
  std::span<const Value> steps;
};

/// A stack that files may hold transposed. The live one has the size of `setting` on `axis`.
struct TransposedStack {
  std::string_view name;
  size_t axis = 0;
  std::string_view setting;
};

/// A module that is a model with facts of its own, such as a vision tower.
struct Submodel {
  std::string_view path;
  std::string_view model_type;
  std::string_view class_name;
  /// The path of its section in the config. It ends in a dot, or is empty for the same section.
  std::string_view section;
  /// If this is set, the section may name another type, whose class in this role is then used.
  std::string_view role;
};

/// Layers or experts whose number the config gives.
struct CountedList {
  std::string_view path;
  /// "count": a setting is the length. "length": a setting is a list of that length. "depths": a
  /// setting lists the length in each stage. "rows": a setting is the first size of a tensor.
  std::string_view how;
  /// The names that the setting may have.
  Texts settings;
  /// The setting's value in a config that leaves it out, if the table knows.
  std::optional<int64_t> fallback;
};

/// The weights that `tie_word_embeddings` ties, in one section of the config.
struct TiedWeights {
  std::string_view section;
  bool is_default = false;
  /// Whether the model ties them even if the setting is false.
  bool is_always = false;
  /// Whether the same setting in `text_config` ties them too.
  bool is_inherited = false;
  /// Whether the setting also changes what the model computes, as by scaling its output.
  bool changes_output = false;
  /// Each pair has a second name, and then the name under which the weight is saved.
  std::vector<std::pair<std::string_view, std::string_view>> pairs;
  /// Set in place of `pairs` if other settings decide which layers share a tensor of this name.
  std::string_view unknown;
};

/// The facts about one class. Rules, lists and ties leave out those of its submodels.
struct ClassFacts {
  std::string_view name;
  Texts roles;
  /// The path of the model below a head, as in "model". It is empty for a class without a head.
  std::string_view base;
  std::vector<Submodel> submodels;
  /// Its outermost modules and those of its base. A small head is listed tensor by tensor.
  Texts outline;
  /// The tensors that have a row for each label.
  Texts labels;
  std::vector<CountedList> lists;
  std::vector<TiedWeights> ties;

  std::vector<Rename> renames;
  std::vector<Fusion> fusions;
  /// Names that loading also takes. In these, `live` is the name that save_pretrained would write.
  std::vector<Rename> aliases;
  /// The same for the ends of names, such as "LayerNorm.gamma".
  std::vector<Rename> old_endings;
  std::vector<TransposedStack> transposed;

  /// The tensors that are never saved, since the model computes them.
  Texts unsaved;
  /// Globs for what loading passes over. They match a name that has a dot put before it.
  Texts ignored;
  /// A tensor stays in float32 if its name contains one of these. The second list applies only when
  /// the rest of the model is in float16.
  Texts float32;
  Texts not_float16;

  /// Keeps the texts alive.
  Document source;
};

/// The classes of a `model_type`, the base model first. There are none if the table lacks the type.
std::vector<ClassFacts> classes_of(std::string_view model_type);

/// The types that rename or fuse some tensors themselves.
Texts types_with_two_spellings();

}  // namespace reshard::transformers
