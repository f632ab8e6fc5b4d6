// What each format gives to the jobs. A driver only says where bytes are, and the engine moves
// them.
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

struct ReadOptions {
  PartsToRead parts;
  /// The names and shapes in flat FSDP buffers.
  Location shapes;
  RulesFile rules;
  /// The number of ranks, if the user vouches for it.
  std::optional<int64_t> source_ranks;
  std::vector<std::string> ignored_settings;
  /// Set for a job that must not give a tied head the name that its files leave out.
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
  std::string detail;
  Priority priority = Priority::kLooseFile;
  /// Where accelerate saved several models.
  int64_t model_index = 0;
  /// The names in the folder that hold its weights: pointing at one means this checkpoint.
  std::vector<std::string> members;
  /// The names that hold its optimizer.
  std::vector<std::string> companions;
  /// Globs for the files that belong to it inside those members and companions that are folders.
  std::vector<std::string> inner_files;
  /// Whether its reader can take the subtree that the user names.
  bool takes_key = false;
  /// Whether it may hold flat buffers, whose shapes the user then has to give.
  bool takes_shapes = false;
  /// The parent folder, if the run's config and tokenizer are there.
  Location home;
  /// The file in that folder that names the latest checkpoint, if there is one.
  Location pointer;
  /// The origin's format, detail and path are filled in by the caller, unless this sets them.
  std::function<Checkpoint(const ReadOptions&)> read;
};

/// The files of a candidate in `folder`, relative to that folder. Of the folders among its members
/// and companions, only the files that match its `inner_files` count.
std::vector<std::string> own_files(const Candidate& candidate, const Location& folder);
struct WriteOptions {
  int64_t dp = 1;
  /// False to leave out all that only training needs.
  bool with_training_state = true;
  std::optional<int64_t> max_shard_bytes;
  /// The base model whose names and side files the output is to have.
  std::optional<Checkpoint> like;
  /// The config of the job that is to resume, if --like names that.
  std::optional<Settings> job_config;
  /// The user's own partition rules.
  std::vector<Rule> rules;
  ModelParallel parallel;
  std::optional<LayerNames> names;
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

/// Adds what a job needs beside its tensors to resume, and notes what stays behind. A file whose
/// name is already in the plan is not added again.
void carry_side_files(const Checkpoint& checkpoint, const WriteOptions& options, WritePlan& result);

/// A format that a driver writes, and what that needs of a job.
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
  /// Whether it uses the optimizer of the checkpoint that it is to be like.
  PartsToRead::Need like_optimizer = PartsToRead::Need::kNo;
  /// Whether it can write model-parallel ranks as they were saved, so that they need no joining.
  bool keeps_model_ranks = false;
  /// Set if `like` may name the config file of the job that is to resume.
  Settings (*read_job_config)(const Location&) = nullptr;
  /// Set if the format has a say in the casts. It may refuse them, or add some of its own.
  Selection (*fit_casts)(Selection, const Checkpoint&, const WriteOptions&) = nullptr;
  /// Set if its framework needs other names or another optimizer than a source may have.
  Checkpoint (*adapt)(Checkpoint, const WriteOptions&) = nullptr;
  WritePlan (*write)(const Checkpoint&, const WriteOptions&) = nullptr;

  bool is_export() const { return holds == Holds::kWeights; }
};

struct FormatDriver {
  /// Looks at the names in one folder, and offers what it could read there.
  std::vector<Candidate> (*detect)(const Folder&) = nullptr;
  std::vector<Target> targets;
};

}  // namespace reshard
