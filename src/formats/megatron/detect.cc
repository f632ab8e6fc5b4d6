#include "formats/megatron/detect.h"

#include <algorithm>

#include "base/text.h"
#include "containers/dcp/read.h"
#include "formats/megatron/grid.h"
#include "formats/megatron/read/dist.h"
#include "formats/megatron/read/torch.h"
#include "formats/megatron/run_files.h"
#include "formats/pointer.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

bool is_rank_folder(std::string_view name) {
  return match_numbered("mp_rank_#", name) || match_numbered("mp_rank_#_#", name) ||
         match_numbered("mp_rank_#_#_#", name);
}

/// Other tools put a metadata.json beside a DCP too.
bool is_torch_dist(const Folder& folder) {
  constexpr int64_t kLargestFile = 4096;
  if (folder.has("common.pt") && (folder.has(".metadata") || folder.has("metadata.json")))
    return true;
  if (!folder.has("metadata.json") || !is_file(folder / "metadata.json")) return false;
  const SourcePtr file = open_file(folder / "metadata.json");
  const std::string head = file->read(0, std::min(file->size_bytes(), kLargestFile));
  return contains(from_utf16(head).value_or(head), "sharded_backend");
}

}  // namespace

std::vector<Candidate> detect_megatron(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = "megatron",
                      .detail = "Megatron, torch format",
                      .priority = Candidate::Priority::kTraining};
  std::vector<std::string> ranks;
  std::ranges::copy_if(folder.names, std::back_inserter(ranks), is_rank_folder);
  if (is_torch_dist(folder)) {
    candidate.format = "megatron-dist";
    candidate.detail = "Megatron, torch_dist format";
    std::ranges::copy_if(
        folder.names, std::back_inserter(candidate.members), [](const std::string& name) {
          return is_dcp_file(name) || is_one_of(name, {"metadata.json", "common.pt"});
        });
    candidate.read = std::bind_front(read_megatron_dist, folder.path);
  } else if (!ranks.empty()) {
    candidate.members = ranks;
    candidate.inner_files = {kRankFileName, kBuffersFileName};
    candidate.read = std::bind_front(read_megatron_torch, folder.path, ranks);
  } else if (folder.has(kRankFileName)) {
    candidate.members = {kRankFileName};
    if (folder.has(kBuffersFileName)) candidate.members.emplace_back(kBuffersFileName);
    candidate.read =
        std::bind_front(read_megatron_torch, folder.path, std::vector<std::string>{""});
  } else {
    return {};
  }
  for (const char* name : {kTrainStateName, kRunConfigName}) {
    if (folder.has(name)) candidate.members.emplace_back(name);
  }
  follow_pointer(folder, kTrackerName, candidate);
  return {candidate};
}

}  // namespace reshard
