#include "formats/hf/write.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "containers/weight_files.h"
#include "formats/hf/like.h"
#include "formats/hf/weights.h"
#include "models/transformers/live_model.h"
#include "state/adapter.h"
#include "state/adapter_config.h"
#include "state/parameters.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using enum SideFile;

/// Removes the "module." that DistributedDataParallel and DeepSpeed put before every name. Returns
/// whether any name had it.
bool strip_module_prefix(std::vector<NamedTensor>& weights) {
  constexpr std::string_view kPrefix = "module.";
  const auto is_wrapped = [&](const NamedTensor& weight) {
    return weight.name.starts_with(kPrefix);
  };
  if (std::ranges::none_of(weights, is_wrapped)) return false;
  std::map<std::string, std::string> stored_names;
  for (NamedTensor& weight : weights) {
    const std::string stored = weight.name;
    while (is_wrapped(weight)) weight.name.erase(0, kPrefix.size());
    if (const auto [first, is_new] = stored_names.emplace(weight.name, stored); !is_new) {
      throw ambiguous("names collide: '{}' and '{}' would both be written as '{}'", first->second,
                      stored, weight.name)
          .with_hint(message("leave one out with {}", option::kExclude));
    }
  }
  return true;
}

/// The size of the vocabulary that a config.json gives, if the file is there.
std::optional<int64_t> vocabulary_at(const std::optional<Location>& path) {
  if (!path || !is_file(*path)) return std::nullopt;
  return transformers::vocabulary_size_in(Settings::from_json(*path));
}

class FolderWriter {
 public:
  FolderWriter(const Checkpoint& checkpoint, const WriteOptions& options)
      : checkpoint_(checkpoint), options_(options), weights_(checkpoint.weights()) {}

  WritePlan write() && {
    if (strip_module_prefix(weights_)) result_.notes.add_routine("removed module. from the names");
    const bool as_adapter = is_adapter(weights_) ||
                            checkpoint_.origin.path.stem() == "adapter_model" ||
                            (checkpoint_.side_file("adapter_config.json") &&
                             weights_[0].name.starts_with("base_model."));
    if (as_adapter) {
      write_adapter();
    } else {
      write_model();
    }
    note_unused_files();
    result_.tensors = std::ssize(weights_);
    return std::move(result_);
  }

 private:
  void write_model() {
    std::optional<ModelConfig> config;
    if (checkpoint_.config) {
      config.emplace(*checkpoint_.config, take("config.json").value_or(Location()));
    } else if (const std::optional<Location> path = take("config.json")) {
      config.emplace(*path);
    }
    const Settings settings = config ? config->settings() : Settings({}, "");
    if (settings.has("_diffusers_version") || settings.has("_class_name") ||
        checkpoint_.origin.path.filename().starts_with("diffusion_pytorch_model"))
      return write_for_diffusers(config);
    if (config && settings.has("pretrained_cfg")) return write_for_timm(*config);

    const Checkpoint run{.parameters = parameters_of(weights_),
                         .left_out = checkpoint_.left_out,
                         .origin = checkpoint_.origin};
    weights_ = saved_weights(run, config ? &*config : nullptr, base_with_weights(), result_.notes);
    if (config) {
      config->restore_class_names();
      const std::optional<DType> dtype = main_dtype(weights_);
      // A quantized model's dtype is the one that it computes in.
      if (dtype && config->root().get("quantization_config").is_none()) config->set_dtype(*dtype);
      result_.plan.outputs.push_back(config->output());
    } else {
      warn_of_missing("config.json", "transformers cannot load the folder");
    }
    copy_side_files(
        {kVocabulary, kTokenizerSettings, kChatTemplate, kProcessor, kModelSettings, kModules});
    const auto can_encode = [](const Location& file) {
      return kind_of_side_file(file.filename()) == kVocabulary ||
             kind_of_side_file(file.filename()) == kProcessor;
    };
    if (std::ranges::none_of(used_, can_encode))
      warn_of_missing("tokenizer", "transformers may load an empty tokenizer and raise no error");
    add_weights("model.safetensors", options_.max_shard_bytes.value_or(kDefaultShardBytes));
  }

  /// The other libraries load the names that their models have, and take no dtype from a config.
  void write_as_they_are(const std::optional<ModelConfig>& config) {
    if (const Checkpoint* base = base_with_weights())
      fit_unknown_model_to_base(weights_, *base, /*head_is_tied=*/false, nullptr, result_.notes);
    if (config) result_.plan.outputs.push_back(config->output());
    copy_side_files({kProcessor, kModelSettings});
  }

  void write_for_diffusers(const std::optional<ModelConfig>& config) {
    write_as_they_are(config);
    if (!config) warn_of_missing("config.json", "diffusers cannot load the folder");
    add_weights("diffusion_pytorch_model.safetensors",
                options_.max_shard_bytes.value_or(kDefaultShardBytes));
  }

  void write_for_timm(const ModelConfig& config) {
    // transformers runs a model of timm below this name, and loads it with or without.
    for (NamedTensor& weight : weights_) {
      if (weight.name.starts_with("timm_model."))
        weight.name = replaced(weight.name, "timm_model.", "");
    }
    write_as_they_are(config);
    add_one_file("model.safetensors", "the model", "timm");
  }

  void add_one_file(const std::string& name, std::string_view what, std::string_view library) {
    add_weights(name, INT64_MAX);
    if (result_.plan.outputs.back().size_bytes <= options_.max_shard_bytes.value_or(INT64_MAX))
      return;
    throw usage_error("{} exceeds {}, but {} reads no shards", what, option::kMaxShardSize, library)
        .with_hint("leave that option out");
  }

  void write_adapter() {
    std::optional<ModelConfig> config;
    const Checkpoint* base = base_with_weights();
    if (const std::optional<Location> path = take("adapter_config.json")) {
      config.emplace(*path);
    } else if (const std::optional<Document> made =
                   adapter_config_for(checkpoint_, weights_, base)) {
      config.emplace(*made, Location(), "adapter_config.json");
      result_.notes.add(formatted("made adapter_config.json from the tensors and {}",
                                  take("lora_train_meta.json").value().filename()));
    }
    const Settings settings({nullptr, config ? config->root() : Value()}, "adapter_config.json");
    const std::vector<std::string> frozen =
        keep_only_adapter(weights_, settings, has_other_vocabulary(settings));
    result_.notes.add("these weights are a PEFT adapter, and get its file names");
    if (!frozen.empty())
      result_.notes.add(
          formatted("left out the base model's {}", counted(std::ssize(frozen), "tensor")), frozen);
    if (base != nullptr) require_adapter_like(weights_, *base);
    if (config) {
      result_.plan.outputs.push_back(config->output());
    } else {
      warn_of_missing("adapter_config.json",
                      "peft cannot load the folder, as the tensors do not tell alpha");
    }
    copy_side_files({kVocabulary, kTokenizerSettings, kChatTemplate, kProcessor, kModules});
    add_one_file("adapter_model.safetensors", "the adapter", "peft");
  }

  /// Whether the run's embeddings have another number of tokens than those of the base model.
  bool has_other_vocabulary(const Settings& adapter_config) const {
    const std::optional<int64_t> rows = embedding_rows_in(weights_);
    if (!rows) return false;
    if (const std::optional<Checkpoint>& like = options_.like) {
      const std::vector<NamedTensor> base = like->weights();
      if (const auto base_rows = embedding_rows_in(base))
        return is_adapter(base) || base_rows != rows;
      if (const auto size = vocabulary_at(like->side_file("config.json"))) return size != rows;
    }
    const Location named =
        checkpoint_.origin.path.with_path(adapter_config.text("base_model_name_or_path"));
    const std::optional<int64_t> size =
        named.empty() ? std::nullopt : vocabulary_at(named / "config.json");
    return (size ? size : vocabulary_at(checkpoint_.side_file("config.json"))).value_or(*rows) !=
           *rows;
  }

  const Checkpoint* base_with_weights() {
    if (!options_.like) return nullptr;
    if (!options_.like->parameters.empty()) return &*options_.like;
    result_.notes.add(options_.like->origin.path.string() +
                      " has no weights, so names and shapes were not checked");
    return nullptr;
  }

  std::optional<Location> take(std::string_view name) {
    const std::optional<Location> file = checkpoint_.side_file(name);
    if (file) used_.push_back(*file);
    return file;
  }

  void copy_side_files(std::initializer_list<SideFile> kinds) {
    std::vector<Output>& outputs = result_.plan.outputs;
    for (const Location& file : checkpoint_.side_files) {
      if (std::ranges::count(kinds, kind_of_side_file(file.filename())) > 0)
        outputs.push_back(copy_of(file));
    }
    add_dependents(checkpoint_, outputs);
    for (const Output& output : outputs) used_.push_back(output.original);
  }

  void warn_of_missing(std::string_view what, std::string_view consequence) {
    result_.notes.warn(
        message("found no {} to copy, and without it {}; pass {} with a folder that has it", what,
                consequence, option::kLike));
  }

  void note_unused_files() {
    // The base's files only fill gaps, so an unused one is not worth a note.
    if (options_.like) std::ranges::copy(options_.like->side_files, std::back_inserter(used_));
    if (const std::vector<std::string> names = names_left_behind(checkpoint_, used_);
        !names.empty())
      result_.notes.add("left out these files of the run", names);
    result_.notes.list("left out what is saved with the tensors", top_keys(checkpoint_.extras));
  }

  void add_weights(const std::string& name, int64_t max_shard_bytes) {
    Plan plan = plan_weight_files(weights_, WeightsFormat::kSafetensors, name, max_shard_bytes,
                                  checkpoint_.metadata);
    append(result_.plan.outputs, std::move(plan.outputs));
  }

  const Checkpoint& checkpoint_;
  const WriteOptions& options_;
  std::vector<NamedTensor> weights_;
  std::vector<Location> used_;
  WritePlan result_;
};

}  // namespace

WritePlan write_hf_folder(const Checkpoint& checkpoint, const WriteOptions& options) {
  return FolderWriter(checkpoint, options).write();
}

}  // namespace reshard
