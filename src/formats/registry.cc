#include "formats/registry.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "formats/dcp/detect.h"
#include "formats/dcp/write.h"
#include "formats/deepspeed/detect.h"
#include "formats/deepspeed/write.h"
#include "formats/file/detect.h"
#include "formats/fsdp/detect.h"
#include "formats/fsdp/write.h"
#include "formats/hf/detect.h"
#include "formats/hf/folder.h"
#include "formats/megatron/detect.h"
#include "formats/megatron/write.h"
#include "formats/meta/detect.h"
#include "formats/modelscope/detect.h"
#include "formats/modelscope/write.h"

namespace reshard {
namespace {

/// An earlier format has the first claim on a file.
constexpr auto kDetectors =
    std::to_array<Detector>({detect_deepspeed, detect_modelscope, detect_megatron, detect_meta,
                             detect_fsdp, detect_dcp, detect_hf, detect_files});

constexpr auto kTargets = std::to_array<Target>({
    {Format::kHuggingFace, "hf", write_hf_folder},
    {Format::kDcp, "dcp", write_dcp},
    {Format::kFsdp, "fsdp", write_fsdp_sharded},
    {Format::kFsdpFull, "fsdp-full", write_fsdp_full},
    {Format::kMegatron, "megatron", write_megatron_torch},
    {Format::kMegatronDist, "megatron-dist", write_megatron_dist},
    {Format::kModelScope, "modelscope", write_modelscope},
    {Format::kDeepSpeed, "deepspeed", write_deepspeed},
});

}  // namespace

std::span<const Target> all_targets() { return kTargets; }

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  names.reserve(kTargets.size());
  for (const Target& target : kTargets) names.emplace_back(target.name);
  return names;
}

std::string_view name_of(Format format) {
  return std::ranges::find(kTargets, format, &Target::format)->name;
}

std::optional<Format> parse_format(std::string_view name) {
  const auto* const target = std::ranges::find(kTargets, name, &Target::name);
  return target == kTargets.end() ? std::nullopt : std::optional(target->format);
}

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
