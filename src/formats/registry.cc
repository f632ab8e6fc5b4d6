#include "formats/registry.h"

#include <algorithm>
#include <unordered_set>

// The build generates this header, which includes each folder's driver.h.
#include "format_drivers.h"

namespace reshard {
namespace {

/// An earlier driver has the first claim on a file.
const std::vector<FormatDriver>& all_drivers() {
  static const std::vector<FormatDriver> drivers{
      deepspeed_driver(),   //
      modelscope_driver(),  //
      megatron_driver(),    //
      meta_driver(),        //
      fsdp_driver(),        //
      dcp_driver(),         //
      vllm_driver(),        //
      hf_driver(),          //
      lightning_driver(),   //
      torchtitan_driver(),  //
      {detect_files},
  };
  return drivers;
}

}  // namespace

std::vector<Candidate> detect_all(const Folder& folder) {
  std::vector<Candidate> all;
  std::unordered_set<std::string> claimed;
  for (const FormatDriver& driver : all_drivers()) {
    if (driver.detect == nullptr) continue;
    std::vector<Candidate> found = driver.detect(folder);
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

std::span<const Target> all_targets() {
  static const std::vector<Target> targets = [] {
    std::vector<Target> all;
    uint8_t spare_id = 128;
    for (const FormatDriver& driver : all_drivers()) {
      for (const Target& target : driver.targets)
        all.emplace_back(target).id = target.id.value_or(static_cast<Format>(spare_id++));
    }
    std::ranges::sort(all, {}, &Target::id);
    return all;
  }();
  return targets;
}

std::vector<std::string> target_names() {
  return mapped(all_targets(), [](const Target& one) { return std::string(one.format.name); });
}

std::optional<Format> parse_format(std::string_view name) {
  for (const Target& target : all_targets()) {
    if (target.format.name == name) return target.id;
  }
  return std::nullopt;
}

}  // namespace reshard
