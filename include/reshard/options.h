// The options of the command, as docs/command.md describes them, and what a job reports.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "reshard/dtype.h"
#include "reshard/store.h"

namespace reshard {

/// The sets of tensors in a checkpoint: weights, their float32 master copies, optimizer state.
enum class Part : uint8_t { kModel, kMaster, kOptimizer };
enum class WeightsFormat : uint8_t { kSafetensors, kTorch };
/// The formats that can be written. One that has no constant here is found with `parse_format`.
enum class Format : uint8_t {
  kHuggingFace,
  kDcp,
  kFsdp,
  kFsdpFull,
  kMegatron,
  kMegatronDist,
  kModelScope,
  kDeepSpeed,
  kFsdpRanks,
  kLightning,
  kMegatronBridge,
  kTorchtitan
};
/// Parses the name that the command has for a format, such as "hf".
RESHARD_API std::optional<Format> parse_format(std::string_view name);

/// How Megatron's layers are named: as with --transformer-impl local, as with transformer_engine,
/// or as with transformer_engine and --moe-grouped-gemm.
enum class LayerNames : uint8_t { kLocal, kTransformerEngine, kGroupedExperts };

/// The order in which an optimizer that recorded no names was given its parameters.
enum class OptimizerOrder : uint8_t {
  kUnknown,  ///< State gets names only where the files prove them.
  kModel,    ///< The optimizer was given model.parameters().
};

/// Says how to read a checkpoint, where its path alone leaves that open.
struct SourceOptions {
  std::string tag;
  std::optional<int64_t> model_index;
  std::string key;
  std::filesystem::path shapes;
  std::filesystem::path rules;
  /// States that the files of this many ranks are all there, for files that cannot show it.
  std::optional<int64_t> source_ranks;
  OptimizerOrder optimizer_order = OptimizerOrder::kUnknown;
  /// Settings of the run that would stop a job, and that the caller knows to do no harm.
  std::vector<std::string> ignored_settings;
  /// Further folders that hold files of the same checkpoint, such as those of other nodes.
  std::vector<std::string> with_folders;
};

/// The type for the tensors whose names match a glob.
struct DTypeOverride {
  std::string glob;
  DType dtype = DType::kFloat32;
};

/// A new name for the tensors whose whole names match `from`. A '*' stands for any text, and each
/// '*' in `to` repeats what the same one in `from` has matched.
struct Renaming {
  std::string from;
  std::string to;
};

/// Which tensors a job takes, and how it renames and casts them.
struct Selection {
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  std::vector<std::string> strip_prefixes;
  bool keep_wrappers = false;
  std::optional<DType> dtype;
  /// The first override that matches a tensor decides its type, whatever `dtype` says.
  std::vector<DTypeOverride> dtype_of;
  /// The first renaming that matches a name counts. It is tried after the prefixes are removed.
  std::vector<Renaming> renamings;
};

struct MergeOptions {
  SourceOptions source;
  Selection selection;
  Part part = Part::kModel;
  /// The container to write. By default the output's name decides, or else it is safetensors.
  std::optional<WeightsFormat> format;
  /// The size limit of a shard. By default it is 5 GB for a folder, and a file has no limit.
  std::optional<int64_t> max_shard_bytes;
};

/// The degrees of model parallelism to write. A degree that is unset stays as in the source.
struct ModelParallel {
  std::optional<int64_t> tp, pp, vpp, ep, etp;
  /// The number of layers in each pipeline stage, for stages of unequal size.
  std::vector<int64_t> stage_layers;
};

/// The ZeRO settings in the ds_config of the job that will resume. Unset ones stay the source's.
struct ZeroOptions {
  std::optional<int64_t> stage;
  std::optional<int64_t> sub_group_size;
  std::optional<bool> round_robin;
};

enum class Quantization : uint8_t {
  kFp8,  ///< E4M3 codes with a scale for each block of 128 × 128.
};

struct ConvertOptions {
  SourceOptions source;
  Selection selection;
  /// The format and the data-parallel degree to write. Both are the source's by default.
  std::optional<Format> to;
  std::optional<int64_t> dp;
  bool with_optimizer = true;
  std::filesystem::path like;
  /// The size limit of a shard, for Format::kHuggingFace.
  std::optional<int64_t> max_shard_bytes;
  ModelParallel parallel;
  std::optional<LayerNames> names;
  /// The number of tokens, and Megatron's make_vocab_size_divisible_by.
  std::optional<int64_t> vocab_size;
  std::optional<int64_t> vocab_multiple;
  ZeroOptions zero;
  /// Merges a LoRA adapter into its base, which is in the checkpoint or is `like`.
  bool merge_adapter = false;
  /// Quantizes the linear layers, for Format::kHuggingFace.
  std::optional<Quantization> quantize;
};

struct AverageOptions {
  /// How much each checkpoint counts. They need not add up to 1, and are all equal by default.
  std::vector<double> weights;
  /// How each checkpoint is read, and how the mean is written. No optimizer is ever written.
  ConvertOptions output;
};

struct InspectOptions {
  SourceOptions source;
  /// Also finds which file holds which layers. That reads the header of every piece.
  bool with_map = false;
  /// Also computes digests. That reads all data.
  bool with_digests = false;
  bool with_rules = false;
};

struct VerifyOptions {
  SourceOptions source;
  /// Reads only headers and counters.
  bool is_quick = false;
};

/// Floating elements are close if |left - right| <= absolute + relative × |right|, or both are NaN.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct DiffOptions {
  std::array<SourceOptions, 2> sources;
  /// The selection applies to both checkpoints.
  Selection selection;
  /// The part to compare. By default it is every part that both checkpoints have.
  std::optional<Part> part;
  /// How far floating values may differ. With a tolerance, their dtypes may differ too.
  std::optional<Tolerance> tolerance;
  /// The number of tokens. Any further rows of an embedding are padding.
  std::optional<int64_t> vocab_size;
};

/// How any job runs. A job that only reads uses `threads`, `on_progress`, `stop`, `stores` and
/// `memory_bytes`.
struct JobSettings {
  /// The number of worker threads. Zero picks a number for this machine.
  int threads = 0;
  bool checksums = true;
  bool first_replica = false;
  bool force = false;
  /// Whether the job waits until its output would survive a power cut.
  bool sync = true;
  bool dry_run = false;
  /// Is told what the job reads, chooses and leaves out, before any byte moves. It gets the notes
  /// that a terminal shows, with long lists cut short. The report has all notes in full.
  std::function<void(const std::string&)> on_note;
  /// Is called on the caller's thread. If it throws, the job stops and cleans up.
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
  bool verify = false;
  bool resume = false;

  /// Another thread can stop the job through this. It then cleans up, and throws an Error of the
  /// kind kCancelled.
  std::stop_token stop;
  /// Stores by their schemes. With the key "mem", the path "mem://run/step" lies in that store.
  std::map<std::string, std::shared_ptr<Store>> stores;
  /// The memory for a job with a remote store. It is 512 MiB by default, and at least 192 MiB.
  std::optional<int64_t> memory_bytes;
};

struct JobReport {
  struct File {
    std::filesystem::path path;
    int64_t size_bytes = 0;
  };
  /// How many finite values of a tensor a cast could not hold.
  struct Overflow {
    std::string name;
    int64_t count = 0;
  };

  std::filesystem::path source;
  std::string source_format;
  bool is_dry_run = false;
  std::filesystem::path folder;
  std::vector<File> files;
  int64_t tensors = 0;
  int64_t size_bytes = 0;
  /// The input bytes whose CRC was checked and right, and those that no CRC covered.
  int64_t checked_bytes = 0;
  int64_t unchecked_bytes = 0;
  /// Always empty, since a cast that overflows is an error.
  std::vector<Overflow> overflows;
  std::vector<std::string> notes;
  /// What the caller may not expect. None of these puts the tensors in doubt.
  std::vector<std::string> warnings;
  double seconds = 0;
  bool is_verified = false;
  /// With `resume`: the files that an earlier job had finished.
  int64_t kept_files = 0;
  /// Every file that the job removed or replaced, or that a dry run would.
  std::vector<std::filesystem::path> removed;
};

}  // namespace reshard
