#include "options/table.h"

#include "formats/registry.h"
#include "options/values.h"

namespace reshard {
namespace {

using values::parsed;
using values::Type;

constexpr unsigned bit_of(Verb verb) { return 1U << static_cast<unsigned>(verb); }

constexpr unsigned kMerge = bit_of(Verb::kMerge);
constexpr unsigned kAverage = bit_of(Verb::kAverage);
/// `average` writes its result as `convert` does, and so takes most of the same options.
constexpr unsigned kConvert = bit_of(Verb::kConvert) | kAverage;
constexpr unsigned kInspect = bit_of(Verb::kInspect);
constexpr unsigned kVerify = bit_of(Verb::kVerify);
constexpr unsigned kDiff = bit_of(Verb::kDiff);
constexpr unsigned kMergeWeights = bit_of(Verb::kMergeWeights);
constexpr unsigned kWriters = kMerge | kConvert;
constexpr unsigned kReaders = kWriters | kInspect | kVerify | kDiff | bit_of(Verb::kOpen);
constexpr unsigned kJobs = kWriters | kInspect | kVerify | kDiff | kMergeWeights;
/// Marks an option of which `diff` has a twin for its second checkpoint, such as tag_b.
constexpr unsigned kEachSide = 1U << 31;

OptionValue target_format() {
  const std::vector<std::string> names = target_names();
  return parsed(&ConvertOptions::to, Type::kChoice, join(names, "|"), join(names, " or "),
                parse_format, names);
}

OptionValue dtype() {
  return parsed(&Selection::dtype, Type::kDType, "TYPE",
                "a floating type such as float32, bfloat16, float16, float8_e4m3fn or float8_e5m2",
                parse_dtype, {"bf16", "fp16", "fp32", "float8_e4m3fn", "float8_e5m2"});
}

OptionValue dtypes_by_glob() {
  const auto set = [](Request& request, const std::string& given) {
    const size_t equals = given.rfind('=');
    const std::optional<DType> type = parse_dtype(given.substr(equals + 1));
    if (equals == std::string::npos || equals == 0 || !type) return false;
    request.get<Selection>().dtype_of.push_back({given.substr(0, equals), *type});
    return true;
  };
  return {Type::kDTypes, "GLOB=TYPE", "GLOB=TYPE, such as '*.norm.weight=fp32'", set};
}

OptionValue renamings() {
  const auto set = [](Request& request, const std::string& given) {
    const size_t equals = given.find('=');
    if (equals == std::string::npos) return false;
    request.get<Selection>().renamings.push_back(
        {given.substr(0, equals), given.substr(equals + 1)});
    return true;
  };
  return {Type::kRenamings, "FROM=TO", "FROM=TO, such as 'net.*.w=layers.*.weight'", set};
}

OptionValue threads() {
  constexpr int kMostThreads = 256;
  const auto parse = [](const std::string& given) {
    const int64_t number = parse_count(given).value_or(0);
    return number >= 1 && number <= kMostThreads ? std::optional(static_cast<int>(number))
                                                 : std::nullopt;
  };
  return parsed(&JobSettings::threads, Type::kCount, "N",
                formatted("a number from 1 to {}", kMostThreads), parse);
}

/// The help lists the options in this order.
std::vector<OptionRow> all_options() {
  using namespace values;
  const std::vector<std::string> parts{"model", "master", "optimizer"};
  const char* shard_help = "Past this, write shards and an index (default 5GB)";
  return {
      // What to write.
      {"part", kMerge, choice<Part>(&MergeOptions::part, parts), "What to write (default model)"},
      {"format", kMerge, choice<WeightsFormat>(&MergeOptions::format, {"safetensors", "torch"}),
       "Default: by the name of OUT, else safetensors"},
      {"max_shard_size", kMerge, size(&MergeOptions::max_shard_bytes), shard_help},
      {"to", kConvert, target_format(), "Default: the source's format"},
      {"dp", kConvert, count(&ConvertOptions::dp),
       "Data-parallel ranks; each degree is the source's by default"},
      {"tp", kConvert, count(&ModelParallel::tp), "Tensor-parallel ranks"},
      {"pp", kConvert, count(&ModelParallel::pp), "Pipeline stages"},
      {"vpp", kConvert, count(&ModelParallel::vpp), "Virtual stages on each rank"},
      {"ep", kConvert, count(&ModelParallel::ep), "Expert-parallel ranks"},
      {"etp", kConvert, count(&ModelParallel::etp), "Tensor-parallel ranks for each expert"},
      {"stage_layers", kConvert,
       list(&ModelParallel::stage_layers, Type::kCounts, "N,N,...", parse_count),
       "The layers on each stage, if they differ"},
      {"names", kConvert, choice<LayerNames>(&ConvertOptions::names, {"local", "te", "te-grouped"}),
       "Megatron's layers: its own, or Transformer Engine's"},
      {"zero_stage", kConvert, count(&ZeroOptions::stage), "DeepSpeed's ZeRO stage: 1, 2 or 3"},
      {"sub_group_size", kConvert, count(&ZeroOptions::sub_group_size),
       "The sub_group_size of ZeRO stage 3"},
      {"round_robin", kConvert, flag(&ZeroOptions::round_robin),
       "The round_robin_gradients of ZeRO stages 1 and 2"},
      {"vocab_size", kConvert, count(&ConvertOptions::vocab_size),
       "The number of tokens, without padding"},
      {"vocab_multiple", kConvert, count(&ConvertOptions::vocab_multiple),
       "Megatron's make_vocab_size_divisible_by (default: the source's, or 128)"},
      {"optimizer", kConvert & ~kAverage, flag(&ConvertOptions::with_optimizer),
       "Leave out the optimizer, the scheduler and the trainer's state"},
      {"like", kConvert, text(&ConvertOptions::like, "BASE"),
       "A base model's folder, whose names, shapes and missing side files to take; or a checkpoint "
       "of the new job, or its DeepSpeed config"},
      {"max_shard_size", kConvert, size(&ConvertOptions::max_shard_bytes), shard_help},
      {"weights", kAverage, list(&AverageOptions::weights, Type::kNumbers, "X,X,...", parse_number),
       "How much each checkpoint counts (default: all alike)"},
      {"merge_adapter", kConvert & ~kAverage, flag(&ConvertOptions::merge_adapter),
       "Merge a LoRA adapter into its base, which is in the checkpoint or is BASE"},
      {"quantize", kConvert, choice<Quantization>(&ConvertOptions::quantize, {"fp8"}),
       "Quantize the linear layers of a Hugging Face folder"},
      {"safe_serialization", kMergeWeights, flag(&MergeWeightsOptions::safe_serialization),
       "Write pytorch_model.bin, not model.safetensors",
       "!--unsafe_serialization,!--unsafe-serialization"},
      {"remove_checkpoint_dir", kMergeWeights, flag(&MergeWeightsOptions::remove_checkpoint_dir),
       "Remove the source once the output is checked and on the disk",
       "--remove_checkpoint_dir,--remove-checkpoint-dir"},

      // What to look at.
      {"tensors", kInspect, flag(&OtherOptions::lists_tensors), "List every tensor"},
      {"map", kInspect, flag(&InspectOptions::with_map),
       "Draw which rank's file holds which part of the model"},
      {"digest", kInspect, flag(&InspectOptions::with_digests),
       "Read all data, and print a fingerprint of each tensor and part"},
      {"with_rules", kInspect, flag(&InspectOptions::with_rules),
       "Print the partition rules that apply; with FILE, add those", "--rules"},
      {"quick", kVerify, flag(&VerifyOptions::is_quick), "Read only headers and counters"},
      {"part", kDiff, choice<Part>(&DiffOptions::part, parts), "Default: all that both have"},
      {"atol", kDiff, number(&OtherOptions::atol), "Allow this much error"},
      {"rtol", kDiff, number(&OtherOptions::rtol), "Allow this much more, times |B|"},
      {"vocab_size", kDiff, count(&DiffOptions::vocab_size),
       "The number of tokens; further rows are padding"},

      // Which tensors, under which names and in which types.
      {"dtype", kWriters | kDiff, dtype(),
       "Cast the weights, and dequantize quantized ones: bf16, fp16, fp32, ..."},
      {"dtype_of", kWriters | kDiff, dtypes_by_glob(), "Give these tensors a type of their own"},
      {"include", kWriters | kDiff, texts(&Selection::include, "GLOB"), "Only these tensors"},
      {"exclude", kWriters | kDiff, texts(&Selection::exclude, "GLOB"), "Not these tensors"},
      {"strip_prefix", kWriters | kDiff, texts(&Selection::strip_prefixes, "PREFIX"),
       "Remove this from names"},
      {"rename", kWriters | kDiff, renamings(), "Give tensors other names; * stands for any text"},
      {"keep_wrappers", kWriters | kDiff, flag(&Selection::keep_wrappers),
       "Keep _orig_mod. and the like in names"},

      // What the path alone does not settle.
      {"tag", kReaders | kEachSide, text(&SourceOptions::tag, "NAME"),
       "Which of several checkpoints: its name, or latest"},
      {"model_index", kReaders | kEachSide, count(&SourceOptions::model_index, 0),
       "Which of several models that accelerate saved (default 0)"},
      {"key", kReaders | kEachSide, text(&SourceOptions::key, "PATH"),
       "The subtree that holds the weights, such as app.model"},
      {"shapes", kReaders | kEachSide, text(&SourceOptions::shapes, "FILE"),
       "JSON with the names and shapes in flat FSDP buffers"},
      {"source_ranks", kReaders | kEachSide, count(&SourceOptions::source_ranks),
       "How many ranks saved it, where the files cannot show that all are there"},
      {"optimizer_order", kReaders | kEachSide,
       choice<OptimizerOrder>(&SourceOptions::optimizer_order, {"model"}, 1),
       "Say that an optimizer without names was given model.parameters()"},
      {"with_folders", (kReaders & ~kAverage) | kEachSide,
       texts(&SourceOptions::with_folders, "FOLDER"),
       "Another folder or URL with files of this checkpoint", "--with"},
      {"rules", kReaders, text(&SourceOptions::rules, "FILE"),
       "JSON that says how tensor parallelism cuts tensors"},
      {"ignore_setting", kReaders, texts(&SourceOptions::ignored_settings, "NAME"),
       "Take this setting of a Megatron run or an adapter to be harmless"},

      // How the job runs.
      {"force", kWriters, flag(&JobSettings::force), "Replace what is in the way at OUT"},
      {"verify", kWriters, flag(&JobSettings::verify),
       "Read the output back, and compare it with the source"},
      {"resume", kWriters, flag(&JobSettings::resume),
       "Keep what an interrupted job has already written"},
      {"checksums", kWriters, flag(&JobSettings::checksums), "Do not check the input's CRCs"},
      {"replicas", kWriters, choice<bool>(&JobSettings::first_replica, {"equal", "first"}),
       "Where ranks' copies differ: refuse (default), or take the first"},
      {"sync", kWriters | kMergeWeights, flag(&JobSettings::sync),
       "Wait until the output is on the disk (the default), or do not", "--sync,!--no-sync"},
      {"dry_run", kWriters | kMergeWeights, flag(&JobSettings::dry_run),
       "Check the headers and list the output; write nothing"},
      {"memory", kJobs, size(&JobSettings::memory_bytes), "For a job with a URL (default 512MiB)"},
      {"threads", kJobs, threads(),
       "Default: one for each core, and more while they wait for storage, at most 32"},
  };
}

OptionRow for_second_side(OptionRow row) {
  row.name += "_b";
  if (!row.own_flags.empty()) row.own_flags += "-b";
  row.help = "The same for B";
  row.value.set = [set = row.value.set](Request& request, const std::string& text) {
    std::swap(request.get<SourceOptions>(), request.get<OtherOptions>().source_b);
    const bool is_set = set(request, text);
    std::swap(request.get<SourceOptions>(), request.get<OtherOptions>().source_b);
    return is_set;
  };
  return row;
}

}  // namespace

std::vector<std::string> OptionRow::flags() const {
  if (!own_flags.empty()) return split(own_flags, ',');
  const std::string dashed = join(split(name, '_'), "-");
  if (value.type != OptionValue::Type::kFlag || value.usual_flag == false) return {"--" + dashed};
  if (value.usual_flag) return {"!--no-" + dashed};
  return {"--" + dashed, "!--no-" + dashed};
}

void OptionRow::set(Request& request, const std::string& text) const {
  if (value.set(request, text)) return;
  throw usage_error("{} takes {}, not '{}'", Option{name}, value.form, text);
}

std::vector<OptionRow> options_of(Verb verb) {
  std::vector<OptionRow> rows;
  for (const OptionRow& row : all_options()) {
    if ((row.verbs & bit_of(verb)) == 0) continue;
    rows.push_back(row);
    if (verb == Verb::kDiff && (row.verbs & kEachSide) != 0) rows.push_back(for_second_side(row));
  }
  return rows;
}

}  // namespace reshard
