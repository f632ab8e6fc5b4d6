#include "formats/registry.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "formats/dcp/detect.h"
#include "formats/file/detect.h"
#include "formats/foreign/detect.h"
#include "formats/fsdp/detect.h"
#include "formats/hf/detect.h"

namespace reshard {
namespace {

/// An earlier format has the first claim on a file.
constexpr std::array<Detector, 5> kDetectors{detect_foreign, detect_fsdp, detect_dcp, detect_hf,
                                             detect_files};

}  // namespace

std::vector<Candidate> detect_all(const Folder& folder) {
  std::vector<Candidate> all;
  std::unordered_set<std::string> claimed;
  for (const Detector detect : kDetectors) {
    std::vector<Candidate> found = detect(folder);
    std::erase_if(found, [&](const Candidate& candidate) {
      return std::ranges::any_of(candidate.members,
                                 [&](const std::string& name) { return claimed.contains(name); });
    });
    for (Candidate& candidate : found) {
      claimed.insert(candidate.members.begin(), candidate.members.end());
      claimed.insert(candidate.companions.begin(), candidate.companions.end());
      all.push_back(std::move(candidate));
    }
  }
  return all;
}

}  // namespace reshard
