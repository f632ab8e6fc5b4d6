#include "formats/modelscope/driver.h"

#include "base/text.h"
#include "formats/driver.h"
#include "formats/modelscope/experts.h"
#include "models/megatron/names.h"
#include "models/rules/builtin.h"
#include "transforms/for_target.h"

namespace reshard {
namespace {

std::vector<Candidate> detect_modelscope(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = kModelScopeFormat,
                      .detail = "ModelScope",
                      .priority = Candidate::Priority::kTraining};
  const std::vector<std::string> rank_files = modelscope_rank_files(folder);
  for (const std::string& name : rank_files) candidate.members.push_back(split(name, '/')[0]);
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members), is_expert_file);
  if (candidate.members.empty()) return {};
  candidate.inner_files = {"model_rng.pt"};
  follow_pointer(folder, kTrackerName, candidate);
  const Location above = parent_of(folder.path);
  if (!folder.has("configuration.json") &&
      (is_file(above / "configuration.json") ||
       (own_name(folder.path) == "model" && is_file(above / "config.json")))) {
    candidate.home = above;
  }
  candidate.read = std::bind_front(read_modelscope, folder.path, rank_files,
                                   candidate.home.empty() ? folder.path : candidate.home);
  return {candidate};
}

Checkpoint adapt_to_modelscope(Checkpoint source, const WriteOptions& /*options*/) {
  refuse_optimizer(source, "ModelScope's files have no place for it");
  const Settings config = json_beside(source, "config.json");
  if (has_name_with(source.parameters, kRouterPart) &&
      (source.origin.format != kModelScopeFormat || config.has(kCutExpertsKey)))
    set_expert_rules(source, config.is_set(kCutExpertsKey));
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
