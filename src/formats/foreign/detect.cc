#include "formats/foreign/detect.h"

#include <algorithm>

#include "core/text.h"

namespace reshard {

std::vector<Candidate> detect_foreign(const Folder& folder) {
  const auto is_deepspeeds = [](const std::string& name) {
    return matches_glob("*zero_pp_rank_*_states.pt", name) ||
           matches_glob("layer_*-model_*states.pt", name);
  };
  if (std::ranges::none_of(folder.names, is_deepspeeds)) return {};
  Candidate candidate{
      .path = folder.path, .detail = "DeepSpeed", .standing = Candidate::Standing::kTraining};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members),
                       [](const std::string& name) { return name.ends_with("_states.pt"); });
  candidate.read = [path = folder.path](const ReadOptions&) -> Checkpoint {
    throw unsupported("{}: a DeepSpeed checkpoint, which this version cannot read", path.string());
  };
  return {candidate};
}

}  // namespace reshard
