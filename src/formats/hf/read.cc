#include "formats/hf/read.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/prefetcher.h"
#include "base/text.h"
#include "containers/json.h"
#include "containers/stored_files.h"
#include "formats/hf/driver.h"
#include "state/parameters.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

Checkpoint read_torchtune(const Folder& folder, int64_t epoch, int64_t files,
                          const ReadOptions& options) {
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

WeightMap read_weight_map(const Location& index) {
  const Document document = read_json(index);
  return reading(index, [&] {
    const std::span<const Pair> pairs = document.root.at("weight_map").pairs();
    if (pairs.empty()) throw Malformed("its weight_map is empty");
    std::map<std::string_view, size_t> positions;
    for (const Pair& pair : pairs) positions.emplace(pair.value.text(), 0);
    WeightMap map;
    for (auto& [name, position] : positions) {
      position = map.files.size();
      map.files.push_back(path_inside(index.parent_path(), name, index.string()));
    }
    for (const Pair& pair : pairs) {
      map.file_of_tensor.emplace_back(pair.key.text(), positions.at(pair.value.text()));
    }
    return map;
  });
}

Checkpoint read_weight_files(const WeightMap& map, const Location& where,
                             const PartsToRead& parts) {
  require_files(map.files, where.string());
  Checkpoint checkpoint;
  checkpoint.origin.files = map.files;
  StateDict leaves;
  std::unordered_map<std::string, size_t> found_in;
  Prefetcher<StateFile> shards(map.files[0].context(), map.files.size(),
                               [&](size_t file) { return read_state_file(map.files[file]); });
  for (size_t file = 0; file < map.files.size(); ++file) {
    StateFile contents = shards.next();
    checkpoint.origin.has_model_order = map.files.size() == 1 && contents.container == "torch";
    checkpoint.metadata.merge(contents.metadata);
    for (Leaf& leaf : contents.leaves) {
      const auto [first, is_new] = found_in.emplace(dotted(leaf.path), file);
      if (!is_new && first->second != file) {
        throw damaged("{}: '{}' is also in {}", map.files[file], first->first,
                      map.files[first->second].filename())
            .with_cause(Cause::kMixedSaves);
      }
      leaves.push_back(std::move(leaf));
    }
  }

  std::vector<std::string> absent;
  for (const auto& [name, file] : map.file_of_tensor) {
    const auto found = found_in.extract(name);
    if (!found || found.mapped() != file) {
      absent.push_back(formatted("{} lacks '{}'", map.files[file], name));
    }
  }
  if (!absent.empty()) {
    throw damaged("{}: the shards do not hold what it says:", where)
        .with_details(absent)
        .with_cause(Cause::kMixedSaves);
  }
  if (!map.file_of_tensor.empty() && !found_in.empty()) {
    std::vector<std::string> unlisted;
    for (const auto& [name, file] : found_in) unlisted.push_back(name);
    std::ranges::sort(unlisted);
    checkpoint.notes.add("also took what the shards hold but the index omits", unlisted);
  }
  add_model_tree(checkpoint, std::move(leaves), parts, where.string());
  return checkpoint;
}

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
    candidate.read = std::bind_front(read_torchtune, folder, numbers->back(), numbers->front());
  }
  std::vector<Candidate> candidates;
  for (auto& [epoch, candidate] : epochs) candidates.push_back(std::move(candidate));
  return candidates;
}

}  // namespace reshard
