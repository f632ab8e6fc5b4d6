#include "formats/registry.h"

#include <algorithm>
#include <unordered_set>

// The build makes this of each folder's support.h.
#include "supported_formats.h"

namespace reshard {
namespace {

/// An earlier format has the first claim on a file.
const std::vector<FormatDriver>& all_formats() {
  static const std::vector<FormatDriver> formats{
      deepspeed_support(),   //
      modelscope_support(),  //
      megatron_support(),    //
      meta_support(),        //
      fsdp_support(),        //
      dcp_support(),         //
      hf_support(),          //
      file_support(),
  };
  return formats;
}

}  // namespace

std::span<const Target> all_targets() {
  static const std::vector<Target> targets = [] {
    std::vector<Target> all;
    for (const FormatDriver& format : all_formats())
      all.insert(all.end(), format.targets.begin(), format.targets.end());
    std::ranges::sort(all, {}, &Target::format);
    return all;
  }();
  return targets;
}

const Target& target_of(Format format) {
  const auto target = std::ranges::find(all_targets(), format, &Target::format);
  if (target == all_targets().end()) throw usage_error("there is no such format");
  return *target;
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const Target& target : all_targets()) names.emplace_back(target.name);
  return names;
}

std::string_view name_of(Format format) { return target_of(format).name; }

std::optional<Format> parse_format(std::string_view name) {
  const auto target = std::ranges::find(all_targets(), name, &Target::name);
  return target == all_targets().end() ? std::nullopt : std::optional(target->format);
}

std::vector<Candidate> detect_all(const Folder& folder) {
  std::vector<Candidate> all;
  std::unordered_set<std::string> claimed;
  for (const FormatDriver& format : all_formats()) {
    std::vector<Candidate> found = format.detect(folder);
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
