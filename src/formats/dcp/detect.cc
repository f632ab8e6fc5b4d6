#include "formats/dcp/detect.h"

#include <algorithm>

#include "containers/dcp/read.h"

namespace reshard {

std::vector<Candidate> detect_dcp(const Folder& folder) {
  Candidate candidate{.path = folder.path,
                      .format = "dcp",
                      .detail = "PyTorch distributed checkpoint",
                      .standing = Candidate::Standing::kTraining};
  std::ranges::copy_if(folder.names, std::back_inserter(candidate.members), is_dcp_file);
  if (candidate.members.empty()) return {};
  candidate.read = [path = folder.path](const ReadOptions& options) {
    DcpContents contents = read_dcp(path);
    Checkpoint checkpoint{.origin = std::move(contents.origin),
                          .notes = std::move(contents.notes),
                          .warnings = std::move(contents.warnings)};
    add_model_tree(checkpoint, std::move(contents.leaves), options.wanted, path.string());
    return checkpoint;
  };
  return {candidate};
}

}  // namespace reshard
