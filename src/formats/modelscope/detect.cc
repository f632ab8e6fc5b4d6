#include "formats/modelscope/detect.h"

#include <algorithm>

#include "base/text.h"
#include "formats/modelscope/read.h"
#include "formats/pointer.h"
#include "storage/files.h"

namespace reshard {
namespace {

/// GPT-MoE keeps its dense layers in mp_rank_NN/model_rng.pt, beside a file for each expert.
Candidate refused_moe(const Folder& folder, Candidate candidate) {
  candidate.members = folder.names;
  std::erase_if(candidate.members,
                [](const std::string& name) { return !contains(name, "mp_rank_"); });
  candidate.read = [folder](const ReadOptions&) {
    refuse_expert_files(folder);
    return Checkpoint();
  };
  return candidate;
}

}  // namespace

std::vector<Candidate> detect_modelscope(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = "modelscope",
                      .detail = "ModelScope",
                      .priority = Candidate::Priority::kTraining};
  for (const std::string& name : folder.names) {
    if (is_expert_file(name)) return {refused_moe(folder, candidate)};
    if (modelscope_rank_of(name)) candidate.members.push_back(name);
  }
  if (candidate.members.empty()) return {};
  follow_pointer(folder, kTrackerName, candidate);
  const fs::path above = parent_of(folder.path);
  if (!folder.has("configuration.json") &&
      (is_file(above / "configuration.json") ||
       (own_name(folder.path) == "model" && is_file(above / "config.json")))) {
    candidate.home = above;
  }
  candidate.read = std::bind_front(read_modelscope, folder.path, candidate.members,
                                   candidate.home.empty() ? folder.path : candidate.home);
  return {candidate};
}

}  // namespace reshard
