#include "transforms/side_files.h"

#include "base/text.h"
#include "containers/json.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

using enum SideFile;

constexpr auto kKinds = std::to_array<std::pair<const char*, SideFile>>({
    {"config.json", kConfig},
    {"adapter_config.json", kAdapterConfig},
    {"generation_config.json", kModelSettings},
    {"quantize_config.json", kModelSettings},
    {"quantization_config.json", kModelSettings},
    {"hf_quant_config.json", kModelSettings},
    {"tokenizer.json", kVocabulary},
    {"tokenizer.model", kVocabulary},
    {"tokenizer.model.v[0-9]", kVocabulary},
    {"vocab.json", kVocabulary},
    {"vocab.txt", kVocabulary},
    {"vocab.bpe", kVocabulary},
    {"merges.txt", kVocabulary},
    {"bpe.codes", kVocabulary},
    {"normalizer.json", kVocabulary},
    {"tekken.json", kVocabulary},
    {"*.tiktoken", kVocabulary},
    {"tiktoken.model", kVocabulary},
    {"source.spm", kVocabulary},
    {"target.spm", kVocabulary},
    {"spiece.model", kVocabulary},
    {"sentencepiece*.model", kVocabulary},
    {"spm*.model", kVocabulary},
    {"cog-pretrain.model", kVocabulary},
    {"ice_text.model", kVocabulary},
    {"tokenizer_config.json", kTokenizerSettings},
    {"special_tokens_map.json", kTokenizerSettings},
    {"added_tokens.json", kTokenizerSettings},
    {"chat_template.jinja", kChatTemplate},
    {"chat_template.json", kChatTemplate},
    {"processor_config.json", kProcessor},
    {"*preprocessor_config.json", kProcessor},
    {"modules.json", kModules},
    {"sentence_*_config.json", kModules},
    {"config_sentence_transformers.json", kModules},
    {"meta.pt", kOfFramework},
    {"lora_train_meta.json", kOfFramework},
    {"params.json", kOfFramework},
    {"configuration.json", kOfFramework},
    {"scheduler.pt", kTrainingState},
    {"scheduler.bin", kTrainingState},
    {"scheduler_[0-9]*.bin", kTrainingState},
    {"trainer_state.json", kTrainingState},
    {"training_args.bin", kTrainingState},
    {"sampler.bin", kTrainingState},
    {"sampler_[0-9]*.bin", kTrainingState},
    {"scaler.pt", kTrainingState},
    {"custom_checkpoint_[0-9]*.pkl", kTrainingState},
    {"zero_to_fp32.py", kTrainingState},
    {"zero_to_torch.py", kTrainingState},
    {"rng_state.pth", kPerRank},
    {"rng_state_[0-9]*.pth", kPerRank},
    {"random_states_[0-9]*.pkl", kPerRank},
    {"extra_state_world_size_*.pt", kPerRank},
    {"dl_state_dict*.bin", kPerRank},
    {"fsdp_config.json", kPerRank},
});

}  // namespace

SideFile kind_of_side_file(const std::string& name) {
  for (const auto& [glob, kind] : kKinds) {
    if (matches_glob(glob, name)) return kind;
  }
  return kUnknown;
}

bool is_of_tokenizer(const std::string& name) {
  const SideFile kind = kind_of_side_file(name);
  return kind == kVocabulary || kind == kTokenizerSettings || kind == kChatTemplate;
}

bool is_merged_optimizer_name(std::string_view name) {
  return is_one_of(name, {"optimizer.safetensors", "optimizer_state.bin"});
}

Output copy_of(const Location& file) {
  Layout layout;
  layout.append(Tensor::bytes_of(open_file(file)), file.filename());
  Output copy = Output::of(file.filename(), std::move(layout));
  copy.original = file;
  return copy;
}

Output edited_copy_of(const Location& file, std::string text) {
  Output edition = Output::of_text(file.filename(), std::move(text));
  edition.original = file;
  return edition;
}

Output carried_copy_of(const Checkpoint& checkpoint, const Location& file) {
  if (!checkpoint.config || file.filename() != "config.json") return copy_of(file);
  return edited_copy_of(file, to_json(checkpoint.config->root, JsonStyle::kIndented));
}

std::vector<std::string> names_left_behind(const Checkpoint& checkpoint,
                                           std::span<const Location> used) {
  std::set<Location> taken;
  for (Location path : used) {
    for (; path.path().has_relative_path(); path = path.parent_path()) taken.insert(path);
  }
  std::vector<std::string> names;
  for (const Location& file : checkpoint.side_files) {
    if (!taken.contains(file)) names.push_back(file.filename());
  }
  for (const Location& folder : checkpoint.side_folders) {
    if (!taken.contains(folder)) names.push_back(folder.filename() + "/");
  }
  return names;
}

}  // namespace reshard
