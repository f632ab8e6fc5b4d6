// What a format provides: a detector, which looks at the names in one folder and offers readers,
// and perhaps writers.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/plan.h"
#include "models/rules/file.h"
#include "reshard/options.h"
#include "state/assemble.h"
#include "state/settings.h"

namespace reshard {

namespace fs = std::filesystem;

struct Folder {
  fs::path path;
  /// Without the litter of editors and of macOS.
  std::vector<std::string> names;

  static Folder list(fs::path path);
  bool has(std::string_view name) const;
  /// The same without a leading "./", for messages.
  fs::path operator/(std::string_view name) const { return path == "." ? name : path / name; }
};

/// Links are not resolved: in the Hugging Face cache only the link has its siblings beside it.
fs::path parent_of(const fs::path& path);
/// Also for "." and "..".
std::string own_name(const fs::path& path);

struct ReadOptions {
  PartsToRead parts;
  /// The names and shapes in flat FSDP buffers.
  fs::path shapes;
  RulesFile rules;
  /// The number of ranks, if the user vouches for it.
  std::optional<int64_t> source_ranks;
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

  fs::path path;
  std::string format;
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
  /// As in Origin.
  fs::path home;
  fs::path pointer;
  /// The origin's format, detail and path are filled in by the caller, unless this sets them.
  std::function<Checkpoint(const ReadOptions&)> read;
};

/// The files of a candidate in `folder`, relative to that folder. Of the folders among its members
/// and companions, only the files that match its `inner_files` count.
std::vector<std::string> own_files(const Candidate& candidate, const fs::path& folder);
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
};

/// What a writer makes of a checkpoint.
struct WritePlan {
  Plan plan;
  int64_t tensors = 0;
  std::vector<Note> notes;
  std::vector<std::string> warnings;
};

using Writer = WritePlan (*)(const Checkpoint&, const WriteOptions&);
using Detector = std::vector<Candidate> (*)(const Folder&);

/// Whose models load a format, which decides the names and the optimizer that its writer is given.
enum class Framework : uint8_t { kTransformers, kPyTorch, kMegatron, kModelScope, kDeepSpeed };

struct Target {
  Format format;
  /// As `--to` takes it, and as `inspect` gives it for the output.
  std::string_view name;
  Framework framework;
  Writer write;
  /// Those of `convert`'s options for layouts that apply to it.
  std::vector<std::string_view> options;
};

/// What a format's folder gives to the registry.
struct FormatDriver {
  Detector detect;
  std::vector<Target> targets;
};

}  // namespace reshard
