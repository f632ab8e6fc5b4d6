#include "formats/dcp/detect.h"

#include <algorithm>

#include "containers/dcp/read.h"
#include "models/megatron/dist_marks.h"

namespace reshard {

std::vector<Candidate> detect_dcp(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = "dcp",
                      .detail = "PyTorch distributed checkpoint",
                      .priority = Candidate::Priority::kTraining,
                      .takes_key = true};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members), is_dcp_file);
  if (candidate.members.empty()) return {};
  candidate.read = [path = folder.path](const ReadOptions& options) {
    DcpContents contents = read_dcp(path);
    require_megatron_metadata(path, contents.leaves);
    Checkpoint checkpoint{.origin = std::move(contents.origin), .notes = std::move(contents.notes)};
    add_model_tree(checkpoint, std::move(contents.leaves), options.parts, path.string());
    return checkpoint;
  };
  return {candidate};
}

}  // namespace reshard
