#include "formats/side_files.h"

#include <array>

#include "core/text.h"
#include "engine/input_file.h"

namespace reshard {
namespace {

using enum SideFile;

constexpr auto kKinds = std::to_array<std::pair<const char*, SideFile>>({
    {"config.json", kConfig},
    {"generation_config.json", kConfig},
    {"adapter_config.json", kConfig},
    {"*.py", kConfig},
    {"tokenizer.*", kTokenizer},
    {"tokenizer_config.json", kTokenizer},
    {"vocab.*", kTokenizer},
    {"merges.txt", kTokenizer},
    {"special_tokens_map.json", kTokenizer},
    {"added_tokens.json", kTokenizer},
    {"chat_template.*", kTokenizer},
    {"normalizer.json", kTokenizer},
    {"tekken.json", kTokenizer},
    {"*.tiktoken", kTokenizer},
    {"*.spm", kTokenizer},
    {"*.model", kTokenizer},
    {"*processor_config.json", kProcessor},
    {"scheduler.pt", kTrainingState},
    {"scheduler.bin", kTrainingState},
    {"scheduler_[0-9]*.bin", kTrainingState},
    {"trainer_state.json", kTrainingState},
    {"training_args.bin", kTrainingState},
    {"sampler.bin", kTrainingState},
    {"sampler_[0-9]*.bin", kTrainingState},
    {"scaler.pt", kTrainingState},
    {"custom_checkpoint_*.pkl", kTrainingState},
    {"rng_state*.pth", kOfOneRank},
    {"random_states_*.pkl", kOfOneRank},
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

Output copy_of(const fs::path& file) {
  Layout layout;
  layout.append(Tensor::bytes_of(open_file(file)), file.filename());
  return Output::of(file.filename(), std::move(layout));
}

void carry_side_files(const Checkpoint& checkpoint, const WriteOptions& options, Export& result) {
  std::vector<std::string> per_rank;
  std::vector<std::string> unwanted;
  for (const fs::path& file : checkpoint.side_files) {
    const SideFile kind = kind_of_side_file(file);
    if (kind == kOfOneRank) {
      per_rank.push_back(file.filename());
    } else if ((kind == kTrainingState || kind == kUnknown) && !options.with_training_state) {
      unwanted.push_back(file.filename());
    } else {
      result.plan.outputs.push_back(copy_of(file));
    }
  }
  if (!per_rank.empty()) {
    result.notes.push_back("cannot carry what belongs to the old ranks, such as their RNG state: " +
                           abridged(per_rank));
  }
  if (!unwanted.empty()) result.notes.push_back("left out as asked: " + abridged(unwanted));
}

}  // namespace reshard
