#include "formats/deepspeed/detect.h"

#include <algorithm>

#include "base/text.h"
#include "containers/torch/file.h"
#include "formats/deepspeed/files.h"
#include "formats/deepspeed/read/tag_folder.h"
#include "formats/pointer.h"
#include "storage/files.h"

namespace reshard {
namespace {

/// ModelScope uses the name of DeepSpeed's model file too, and may keep all of its fields.
bool is_deepspeeds(const Folder& folder, std::span<const std::string> members) {
  const auto is_telling = [](const std::string& name) {
    return contains(name, "zero_pp_rank_") || deepspeed::LayerName::parse(name);
  };
  if (std::ranges::any_of(members, is_telling)) return true;
  const auto model = std::ranges::find_if(members, deepspeed::is_model_file);
  if (model == members.end() || folder.has("configuration.json") ||
      is_file(parent_of(folder.path) / "configuration.json"))
    return false;
  try {
    return TorchFile(folder / *model).root().find("ds_version").has_value();
  } catch (const Error&) {
    return is_file(parent_of(folder.path) / "latest");  // Either reader will say what is wrong.
  }
}

}  // namespace

std::vector<Candidate> detect_deepspeed(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = "deepspeed",
                      .detail = "DeepSpeed",
                      .priority = Candidate::Priority::kTraining};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members),
                       deepspeed::is_deepspeed_file);
  if (!is_deepspeeds(folder, candidate.members)) return {};
  candidate.companions = candidate.members;  // Not all of them are read, and none may be replaced.
  candidate.inner_files = {"fp32.pt", "exp_avg.pt", "exp_avg_sq.pt", "step.pt",
                           "optimizer_state.pt"};
  const fs::path above = parent_of(folder.path);
  if (is_file(above / "trainer_state.json")) candidate.home = above;
  for (const char* pointer : {kTrackerName, "latest_universal", "latest"})
    follow_pointer(folder, pointer, candidate);
  candidate.read = std::bind_front(deepspeed::read_tag_folder, folder);
  return {candidate};
}

}  // namespace reshard
