#include <algorithm>
#include <array>

#include "base/text.h"
#include "containers/stored_files.h"
#include "formats/registry.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

constexpr std::array kWeightGlobs{"*.safetensors", "*.pt", "*.pth", "*.bin", "*.ckpt", "*.pth.tar"};
constexpr std::array kSideGlobs{
    "optim*",     "scheduler*",         "sampler*",       "scaler*",
    "rng_state*", "random_states*",     "training_args*", "extra_state*",
    "dl_state*",  "custom_checkpoint*", "meta.pt",        "latest_train_state.pt"};

bool matches_any(std::span<const char* const> globs, const std::string& name) {
  return std::ranges::any_of(globs, [&](const char* glob) { return matches_glob(glob, name); });
}

}  // namespace

Candidate lone_file(const Location& path) {
  const auto read = [path](const ReadOptions& options) {
    StateFile file = read_state_file(path);
    Checkpoint checkpoint;
    checkpoint.origin.format.name = file.container;
    checkpoint.origin.detail = file.container == "torch" ? "torch.save file" : "safetensors file";
    checkpoint.origin.files = {path};
    checkpoint.metadata = std::move(file.metadata);
    checkpoint.origin.has_model_order = file.container == "torch";
    add_model_tree(checkpoint, std::move(file.leaves), options.parts, path.string());
    return checkpoint;
  };
  return {.path = path,
          .detail = "one file",
          .members = {path.filename()},
          .takes_key = true,
          .read = read};
}

std::vector<Candidate> detect_files(const Folder& folder) {
  std::vector<Candidate> candidates;
  for (const std::string& name : folder.names) {
    if (matches_any(kWeightGlobs, name) &&
        (!matches_any(kSideGlobs, name) || is_merged_optimizer_name(name)) &&
        !is_folder(folder / name)) {
      candidates.push_back(lone_file(folder / name));
    }
  }
  return candidates;
}

}  // namespace reshard
