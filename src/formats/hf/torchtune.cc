#include <map>

#include "base/text.h"
#include "formats/hf/driver.h"
#include "formats/hf/read.h"
#include "state/parameters.h"

namespace reshard {
namespace {

Checkpoint read(const Folder& folder, int64_t epoch, int64_t files, const ReadOptions& options) {
  WeightMap map;
  for (int64_t number = 1; number <= files; ++number)
    map.files.push_back(folder / formatted("hf_model_{:04}_{}.pt", number, epoch));
  Checkpoint model = read_weight_files(map, map.files.back(), options.parts);
  // Nothing says how many files there were, but the last layer and the final norm come last.
  if (find_parameter(model.parameters, "model.embed_tokens.weight") != nullptr &&
      find_parameter(model.parameters, "model.norm.weight") == nullptr) {
    throw not_found("{}: the files after it are missing, since none has 'model.norm.weight'",
                    map.files.back())
        .with_cause(Cause::kInterruptedSave);
  }
  return model;
}

}  // namespace

std::vector<Candidate> detect_torchtune(const Folder& folder) {
  std::map<int64_t, Candidate> epochs;
  for (const std::string& name : folder.names) {
    const auto numbers = match_numbered("hf_model_#_#.pt", name);
    if (!numbers || numbers->front() < 1 || numbers->front() > UINT16_MAX) continue;
    // The names come in order, so the last one of an epoch has the highest number.
    Candidate& candidate = epochs[numbers->back()];
    candidate.path = folder / name;
    candidate.format = kHfFormat;
    candidate.detail = "torchtune";
    candidate.priority = Candidate::Priority::kTraining;
    candidate.members.push_back(name);
    candidate.takes_key = true;
    candidate.read = std::bind_front(read, folder, numbers->back(), numbers->front());
  }
  std::vector<Candidate> candidates;
  candidates.reserve(epochs.size());
  for (auto& [epoch, candidate] : epochs) candidates.push_back(std::move(candidate));
  return candidates;
}

}  // namespace reshard
