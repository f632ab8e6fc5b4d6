#include "formats/hf/driver.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "containers/shard_names.h"
#include "containers/stored_files.h"
#include "formats/hf/read.h"
#include "formats/hf/weights.h"
#include "formats/hf/write.h"
#include "models/families/families.h"
#include "models/megatron/args.h"
#include "state/adapter.h"
#include "state/names.h"
#include "state/parameters.h"
#include "transforms/arithmetic/dequantize.h"
#include "transforms/arithmetic/quantize.h"
#include "transforms/for_target.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using MapReader = std::function<WeightMap()>;

/// accelerate numbers every model but the first.
std::optional<int64_t> model_index_of(std::string_view name) {
  for (const std::string_view pattern : {"model_#.safetensors", "pytorch_model_#.bin"}) {
    if (const auto numbers = match_numbered(pattern, name)) return numbers->front();
  }
  return std::nullopt;
}

bool is_standard_name(std::string_view name) {
  return is_one_of(name, {"model.safetensors", "pytorch_model.bin", "adapter_model.safetensors",
                          "adapter_model.bin", "diffusion_pytorch_model.safetensors",
                          "diffusion_pytorch_model.bin"});
}

/// The optimizer file that the Trainer and accelerate save beside a model that is not sharded.
std::vector<std::string> optimizer_beside(const Folder& folder, int64_t model_index) {
  const std::string stem = model_index == 0 ? "optimizer" : formatted("optimizer_{}", model_index);
  for (const std::string& name : {stem + ".pt", stem + ".bin"}) {
    if (folder.has(name)) return {name};
  }
  return {};
}

Candidate candidate_for(const Folder& folder, const std::string& whole,
                        std::vector<std::string> members, const MapReader& read_map) {
  const bool is_safetensors = whole.ends_with(".safetensors");
  Candidate candidate{
      .path = folder / members.back(),
      .format = kHfFormat,
      .detail = formatted("Hugging Face {}", is_safetensors ? "safetensors" : "torch.save files"),
      .priority =
          is_safetensors ? Candidate::Priority::kExport : Candidate::Priority::kSecondaryExport,
      .model_index = model_index_of(whole).value_or(0),
      .members = std::move(members),
      .takes_key = true};
  if (is_merged_optimizer_name(whole)) candidate.priority = Candidate::Priority::kLooseFile;
  candidate.companions = optimizer_beside(folder, candidate.model_index);
  std::optional<Location> optimizer;
  if (!candidate.companions.empty()) optimizer = folder / candidate.companions[0];
  const bool lacks_index =
      candidate.members.size() > 1 && !candidate.members.back().ends_with(kIndexSuffix);
  candidate.read = [=, path = candidate.path](const ReadOptions& options) {
    Checkpoint checkpoint = read_weight_files(read_map(), path, options.parts);
    if (checkpoint.origin.files[0] != path) checkpoint.origin.files.push_back(path);
    // The names of the shards prove them complete, but transformers cannot load them so.
    if (lacks_index)
      checkpoint.origin.flaws.push_back(not_found("{}: its shards have no index", parent_of(path)));
    if (optimizer && should_read_optimizer_at(checkpoint, options.parts, *optimizer)) {
      add_optimizer_tree(checkpoint, read_state_file(*optimizer).leaves, options.parts,
                         optimizer->string());
      checkpoint.origin.files.push_back(*optimizer);
    }
    return checkpoint;
  };
  return candidate;
}

/// Shards that have lost their index still say how many they are.
WeightMap map_from_names(const Location& folder, const std::vector<ShardName>& shards) {
  for (const ShardName& shard : shards) {
    if (shard.count != shards[0].count || shard.number < 1 || shard.number > shard.count) {
      throw damaged("{}: it does not belong with {}, and there is no index", folder / shard.text(),
                    shards[0].text())
          .with_cause(Cause::kMixedSaves);
    }
  }
  WeightMap map;
  for (ShardName name{shards[0].whole, 1, shards[0].count}; name.number <= name.count;
       ++name.number) {
    map.files.push_back(folder / name.text());
  }
  return map;
}

/// A save into a folder that was used before may leave the earlier index behind.
WeightMap map_from_index(const Location& index, const std::vector<ShardName>& shards) {
  WeightMap map = read_weight_map(index);
  if (shards.empty() || std::ranges::any_of(map.files, is_present)) return map;
  throw damaged(
      "{}: it is the index of another save: it names {}, and the folder has {} in its place", index,
      map.files[0].filename(), shards[0].text())
      .with_hint("move the index away, and the shards are read by their numbers");
}

bool is_weights_name(std::string_view whole) {
  return (!whole.starts_with("optimizer") || is_merged_optimizer_name(whole)) &&
         (whole.ends_with(".safetensors") || whole.ends_with(".bin") || whole.ends_with(".pt") ||
          whole.ends_with(".pth"));
}

std::vector<Candidate> detect_hf(const Folder& folder) {
  std::vector<Candidate> candidates;
  std::map<std::string, std::vector<ShardName>> shard_sets;
  const bool is_accelerate_save = folder.has("random_states_0.pkl");
  for (const std::string& name : folder.names) {
    const std::string whole = whole_name_of(name);
    if (!is_weights_name(whole)) continue;
    if (whole != name) {
      std::vector<ShardName>& shards = shard_sets[whole];
      if (const std::optional<ShardName> shard = ShardName::parse(name)) shards.push_back(*shard);
    } else if (is_standard_name(name) || (is_accelerate_save && model_index_of(name))) {
      candidates.push_back(candidate_for(
          folder, name, {name}, [path = folder / name] { return WeightMap{.files = {path}}; }));
    }
  }
  for (const auto& [whole, shards] : shard_sets) {
    auto members = mapped(shards, [](const ShardName& shard) { return shard.text(); });
    MapReader read_map = std::bind_front(map_from_names, folder.path, shards);
    if (const std::string index = whole + std::string(kIndexSuffix); folder.has(index)) {
      members.push_back(index);
      read_map = std::bind_front(map_from_index, folder / index, shards);
    }
    candidates.push_back(candidate_for(folder, whole, std::move(members), read_map));
  }
  append(candidates, detect_torchtune(folder));
  return candidates;
}

/// Whether transformers runs the model under Megatron's or Meta's names, so that they must not be
/// translated. Some models with code of their own do that, as their config.json shows.
bool runs_under_own_names(const Checkpoint& source, const Checkpoint* like) {
  const Framework framework = source.origin.format.framework;
  if (framework == Framework::kMegatron || framework == Framework::kModelScope ||
      framework == Framework::kMeta)
    return false;
  std::optional<Location> path = source.side_file("config.json");
  if (!path && like != nullptr) path = like->side_file("config.json");
  if (!path || args_of(source).has("num_layers")) return false;
  const Settings config = Settings::from_json(*path);
  return config.has("model_type") && find_family(config.text("model_type")) == nullptr &&
         (like == nullptr || config.has("auto_map"));
}

Checkpoint adapt_to_transformers(Checkpoint source, const WriteOptions& options) {
  const Translation translation = options.translation();
  if (has_foreign_names(source) && !runs_under_own_names(source, translation.like)) {
    translate_for_transformers(source, translation);
  } else if (source.origin.format.framework == Framework::kMegatron &&
             (translation.like == nullptr || translation.like->parameters.empty())) {
    throw unsupported("{}: its names are not those of a whole GPT model, and cannot be translated",
                      source.origin.path)
        .with_hint("`reshard merge` writes the tensors under the names that they have");
  } else {
    refuse_translation_options(source, {.vocabulary = translation.vocabulary});
  }
  if (translation.like != nullptr) fill_side_files(source, *translation.like);
  return source;
}

/// The blocks are those of the tensors in the files, so the tensors get that form first.
Checkpoint quantize_for_transformers(const WriteOptions& options, Checkpoint source) {
  Checkpoint model = adapt_to_transformers(std::move(source), options);
  const Location& path = model.origin.path;
  if (is_adapter(model.weights())) {
    throw usage_error("{}: an adapter cannot be quantized", path)
        .with_hint(message("pass {} too", option::kMergeAdapter(true)));
  }
  if (!model.config && !model.side_file("config.json")) {
    throw not_found("{}: there is no config.json, which must say that it is quantized", path)
        .with_hint(message("pass {} with a folder that has it", option::kLike));
  }
  require_unquantized(model, "quantized anew");
  for (Parameter& one : model.parameters) one.name = plain_name(one.name);
  ModelConfig config(json_beside(model, "config.json").document(), Location());
  const Checkpoint* like = options.translation().like;
  const std::vector<NamedTensor> weights = saved_weights(
      model, &config, like != nullptr && !like->parameters.empty() ? like : nullptr, model.notes);
  if (const std::optional<DType> dtype = main_dtype(weights)) config.set_dtype(*dtype);
  model.parameters = parameters_of(weights);
  model.config = config.settings().document();
  model.origin.format = kHfFormat;
  quantize_to_fp8(model);
  return model;
}

}  // namespace

FormatDriver hf_driver() {
  return {
      detect_hf,
      {{.format = kHfFormat,
        .id = Format::kHuggingFace,
        .holds = Target::Holds::kWeights,
        .options = {option::kVocabSize, option::kLike, option::kMaxShardSize, option::kQuantize},
        .adapt = adapt_to_transformers,
        .write = write_hf_folder,
        .quantize = quantize_for_transformers}}};
}

}  // namespace reshard
