// The interface between the jobs and a format. A driver detects, reads and plans its format. It
// only says where bytes are, and the engine moves them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/plan.h"
#include "models/rules/file.h"
#include "reshard/options.h"
#include "state/assemble.h"
#include "state/settings.h"
#include "storage/files.h"
#include "transforms/translate.h"

namespace reshard {

/// What a job and its user tell a reader.
struct ReadOptions {
  PartsToRead parts;
  /// The user's file with the names and shapes in flat FSDP buffers. It may be empty.
  Location shapes;
  /// The user's own partition rules.
  RulesFile rules;
  /// The number of ranks that saved, if the user has stated it.
  std::optional<int64_t> source_ranks;
  /// The settings of the run that the user has declared harmless.
  std::vector<std::string> ignored_settings;
  /// If true, a tied head that the files leave out is not added back under its own name.
  bool keeps_stored_names = false;
};

/// Something in a folder that could be the checkpoint that the user means.
struct Candidate {
  /// From the least to the most preferred.
  enum class Priority : uint8_t {
    kLooseFile,
    kSecondaryExport,  ///< What transformers loads only if there are no safetensors.
    kExport,
    kTraining,
  };

  Location path;
  FormatInfo format;
  /// The format and its variant, for people to read.
  std::string detail;
  Priority priority = Priority::kLooseFile;
  /// The number of the model, if accelerate saved several.
  int64_t model_index = 0;
  /// The names in the folder that hold its weights. A user who passes one means this checkpoint.
  std::vector<std::string> members;
  /// The names in the folder that hold its optimizer.
  std::vector<std::string> companions;
  /// Globs for the checkpoint's own files in any member or companion that is a folder.
  std::vector<std::string> inner_files;
  /// Whether its reader can take the subtree that the user names.
  bool takes_key = false;
  /// Whether it may hold flat buffers, whose shapes the user then has to give.
  bool takes_shapes = false;
  /// The parent folder, if the run's config and tokenizer are there.
  Location home;
  /// The file in that folder that names the latest checkpoint, if there is one.
  Location pointer;
  /// Reads the checkpoint. The caller fills in the origin's format, detail and path if unset.
  std::function<Checkpoint(const ReadOptions&)> read;
};

/// The files of a candidate in `folder`, relative to that folder. Of the folders among its members
/// and companions, only the files that match its `inner_files` count.
std::vector<std::string> own_files(const Candidate& candidate, const Location& folder);

/// What the user has asked of a writer.
struct WriteOptions {
  /// The number of data-parallel ranks to write for.
  int64_t dp = 1;
  /// False to leave out all that only training needs.
  bool with_training_state = true;
  std::optional<int64_t> max_shard_bytes;
  /// The base model or the save of the resuming job whose names and layout the output follows.
  std::optional<Checkpoint> like;
  /// The config of the job that is to resume, if --like names that.
  std::optional<Settings> job_config;
  /// The user's own partition rules.
  std::vector<Rule> rules;
  ModelParallel parallel;
  /// Which of Megatron's layer implementations the job uses.
  std::optional<LayerNames> names;
  /// The number of tokens without padding, and the multiple that the job pads it to.
  std::optional<int64_t> vocabulary;
  std::optional<int64_t> vocabulary_multiple;
  ZeroOptions zero;
  /// Whether the user asked for a dtype.
  bool is_cast = false;

  Translation translation() const { return {like ? &*like : nullptr, vocabulary}; }
};

/// What a writer makes of a checkpoint.
struct WritePlan {
  Plan plan;
  int64_t tensors = 0;
  Notes notes;
};

/// Adds copies of the side files that a job needs to resume, and notes those that stay behind. A
/// file whose name is already in the plan is not added again.
void carry_side_files(const Checkpoint& checkpoint, const WriteOptions& options, WritePlan& result);

/// A format that a driver can write, and how a job must prepare a checkpoint for it.
struct Target {
  /// How much of a run the format has a place for.
  enum class Holds : uint8_t {
    kWeights,               ///< It is an export, from which no job resumes.
    kOptimizer,             ///< Its weights are their own master copy.
    kMastersWithOptimizer,  ///< It has master weights whenever it has an optimizer.
    kMastersInAnyCase,
  };

  FormatInfo format;
  /// Its constant in the C++ API, if it has one.
  std::optional<Format> id;
  Holds holds = Holds::kOptimizer;
  /// The options for layouts that apply to it. A job that is given any other is refused.
  std::vector<OptionName> options;
  /// Whether the writer needs the optimizer of `WriteOptions::like`.
  PartsToRead::Need like_optimizer = PartsToRead::Need::kNo;
  /// Whether it can write model-parallel ranks as they were saved, so that they need no joining.
  bool keeps_model_ranks = false;
  /// Whether it is one torch.save file, which takes the output's name if that is a file's.
  bool is_one_file = false;
  /// Whether its framework runs a model in one type, so that users cannot choose one by name.
  bool has_one_dtype = false;
  /// Reads the resuming job's config file. It is null if --like cannot name such a file.
  Settings (*read_job_config)(const Location&) = nullptr;
  /// Checks the user's casts, and adds those that the format needs. It may be null.
  Selection (*fit_casts)(Selection, const Checkpoint&, const WriteOptions&) = nullptr;
  /// Gives a source the names and the optimizer that the framework expects. It may be null.
  Checkpoint (*adapt)(Checkpoint, const WriteOptions&) = nullptr;
  WritePlan (*write)(const Checkpoint&, const WriteOptions&) = nullptr;
  /// Gives a source its final names, as `adapt` and `write` would, and then quantizes it. It is
  /// null unless `options` has that option.
  Checkpoint (*quantize)(const WriteOptions&, Checkpoint) = nullptr;

  bool is_export() const { return holds == Holds::kWeights; }
};

/// All that the jobs know of one family of formats. registry.cc lists the drivers.
struct FormatDriver {
  /// Looks at the names in one folder, and offers what it could read there. It may be null.
  std::vector<Candidate> (*detect)(const Folder&) = nullptr;
  std::vector<Target> targets;
};

// A pointer is the small file beside a run's checkpoints that names the one to resume from.

/// Megatron's pointer, which it calls the tracker file.
inline constexpr const char* kTrackerName = "latest_checkpointed_iteration.txt";
/// Newer releases of Megatron write this beside the tracker, and trust it more.
inline constexpr const char* kLatestTrainStateName = "latest_train_state.pt";

bool is_pointer_name(std::string_view name);

/// If the folder above has a file called `name`, makes that the candidate's pointer and home.
void follow_pointer(const Folder& folder, std::string_view name, Candidate& candidate);

/// The folder that a pointer names, which need not exist.
Location pointed_at(const Location& pointer);

}  // namespace reshard
