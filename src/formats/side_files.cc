#include "formats/side_files.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/text.h"
#include "formats/side_dependents.h"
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
    {"rng_state.pth", kOfOneRank},
    {"rng_state_[0-9]*.pth", kOfOneRank},
    {"random_states_[0-9]*.pkl", kOfOneRank},
    {"extra_state_world_size_*.pt", kOfOneRank},
    {"dl_state_dict*.bin", kOfOneRank},
    {"fsdp_config.json", kOfOneRank},
});

}  // namespace

SideFile kind_of_side_file(const fs::path& file) {
  for (const auto& [glob, kind] : kKinds) {
    if (matches_glob(glob, file.filename())) return kind;
  }
  return kUnknown;
}

bool is_of_tokenizer(const fs::path& file) {
  const SideFile kind = kind_of_side_file(file);
  return kind == kVocabulary || kind == kTokenizerSettings || kind == kChatTemplate;
}

bool is_merged_optimizer_name(std::string_view name) {
  return is_one_of(name, {"optimizer.safetensors", "optimizer_state.bin"});
}

Output copy_of(const fs::path& file) {
  Layout layout;
  layout.append(Tensor::bytes_of(open_file(file)), file.filename());
  Output copy = Output::of(file.filename(), std::move(layout));
  copy.original = file;
  return copy;
}

Output edition_of(const fs::path& file, std::string text) {
  Output edition = Output::of_text(file.filename(), std::move(text));
  edition.original = file;
  return edition;
}

std::vector<std::string> names_left_behind(const Checkpoint& checkpoint,
                                           std::span<const fs::path> used) {
  std::set<fs::path> taken;
  for (fs::path path : used) {
    for (; path.has_relative_path(); path = path.parent_path()) taken.insert(path);
  }
  std::vector<std::string> names;
  for (const fs::path& file : checkpoint.side_files) {
    if (!taken.contains(file)) names.push_back(file.filename());
  }
  for (const fs::path& folder : checkpoint.side_folders) {
    if (!taken.contains(folder)) names.push_back(folder.filename() / "");
  }
  return names;
}

void carry_side_files(const Checkpoint& checkpoint, const WriteOptions& options,
                      WritePlan& result) {
  std::vector<Output>& outputs = result.plan.outputs;
  std::vector<std::string> per_rank;
  std::vector<std::string> unwanted;
  std::vector<fs::path> known;
  for (const fs::path& file : checkpoint.side_files) {
    const SideFile kind = kind_of_side_file(file);
    if (kind == kUnknown) continue;
    known.push_back(file);
    if (kind == kOfOneRank) {
      per_rank.push_back(file.filename());
    } else if (kind == kTrainingState && !options.with_training_state) {
      unwanted.push_back(file.filename());
    } else if (std::ranges::count(outputs, file.filename().string(), &Output::name) == 0) {
      outputs.push_back(copy_of(file));
    }
  }
  add_dependents(checkpoint, outputs);
  for (const Output& output : outputs) known.push_back(output.original);
  if (!per_rank.empty())
    result.notes.emplace_back("cannot carry what belongs to the old ranks, such as their RNG state",
                              per_rank);
  if (!unwanted.empty()) result.notes.emplace_back("left out as asked", unwanted);
  if (const std::vector<std::string> names = names_left_behind(checkpoint, known); !names.empty())
    result.notes.emplace_back("left behind, as they are not known to belong to a checkpoint",
                              names);
}

}  // namespace reshard
