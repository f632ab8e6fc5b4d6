#include "formats/modelscope/driver.h"

#include "base/text.h"
#include "formats/driver.h"
#include "models/rules/builtin.h"
#include "transforms/for_target.h"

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

std::vector<Candidate> detect_modelscope(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = kModelScopeFormat,
                      .detail = "ModelScope",
                      .priority = Candidate::Priority::kTraining};
  for (const std::string& name : folder.names) {
    if (is_expert_file(name)) return {refused_moe(folder, candidate)};
    if (modelscope_rank_of(name)) candidate.members.push_back(name);
  }
  if (candidate.members.empty()) return {};
  follow_pointer(folder, kTrackerName, candidate);
  const Location above = parent_of(folder.path);
  if (!folder.has("configuration.json") &&
      (is_file(above / "configuration.json") ||
       (own_name(folder.path) == "model" && is_file(above / "config.json")))) {
    candidate.home = above;
  }
  candidate.read = std::bind_front(read_modelscope, folder.path, candidate.members,
                                   candidate.home.empty() ? folder.path : candidate.home);
  return {candidate};
}

Checkpoint adapt_to_modelscope(Checkpoint source, const WriteOptions& /*options*/) {
  refuse_optimizer(source, "ModelScope's files have no place for it");
  const NameScheme scheme = name_scheme_of(source.parameters);
  if (scheme == NameScheme::kMegatronCore || scheme == NameScheme::kMeta ||
      source.origin.format.framework == Framework::kTransformers)
    source.notes.add("the names stay as they are, and none of ModelScope's own models has those");
  return source;
}

}  // namespace

FormatDriver modelscope_driver() {
  return {detect_modelscope,
          {{.format = kModelScopeFormat,
            .id = Format::kModelScope,
            .options = {option::kTp},
            .adapt = adapt_to_modelscope,
            .write = write_modelscope}}};
}

}  // namespace reshard
