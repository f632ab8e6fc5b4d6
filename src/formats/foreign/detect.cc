#include "formats/foreign/detect.h"

#include <array>

#include "containers/dcp/read.h"
#include "core/text.h"

namespace reshard {
namespace {

struct Sign {
  const char* glob;
  const char* framework;
};

constexpr std::array<Sign, 7> kSigns{{
    {"*zero_pp_rank_*_states.pt", "DeepSpeed"},
    {"layer_*model_states.pt", "DeepSpeed"},
    {"mp_rank_*_model_states.pt", "DeepSpeed or ModelScope"},
    {"mp_rank_[0-9][0-9]", "Megatron"},
    {"mp_rank_[0-9][0-9]_[0-9]*", "Megatron"},
    {"model_optim_rng.pt", "Megatron"},
    {"consolidated.[0-9][0-9].pth", "Meta"},
}};

}  // namespace

std::vector<Candidate> detect_foreign(const Folder& folder) {
  Candidate candidate{.path = folder.path, .standing = Candidate::Standing::kTraining};
  const bool is_megatron_dcp =
      folder.has(".metadata") && (folder.has("metadata.json") || folder.has("common.pt"));
  if (is_megatron_dcp) candidate.detail = "Megatron";
  for (const std::string& name : folder.names) {
    if (is_megatron_dcp && is_dcp_file(name)) candidate.members.push_back(name);
    for (const Sign& sign : kSigns) {
      if (!matches_glob(sign.glob, name)) continue;
      candidate.members.push_back(name);
      candidate.detail = sign.framework;
      break;
    }
  }
  // Meta's smaller models are one whole file.
  if (candidate.members.empty() ||
      candidate.members == std::vector<std::string>{"consolidated.00.pth"}) {
    return {};
  }
  // Hugging Face repositories often carry Meta's original files as well.
  if (candidate.detail == "Meta") candidate.standing = Candidate::Standing::kLooseFile;
  candidate.read = [path = folder.path,
                    framework = candidate.detail](const ReadOptions&) -> Checkpoint {
    throw unsupported("{}: a {} checkpoint, which this version cannot read", path.string(),
                      framework);
  };
  return {candidate};
}

}  // namespace reshard
