#include "models/published_names.h"

#include <array>
#include <set>

namespace reshard {
namespace {

/// The start of a live name, and what it may be in published files.
constexpr auto kPublishedPrefixes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"lm_head.", "embed_out."},
    {"lm_head.", "language_model.lm_head."},
    {"model.language_model.", "language_model.model."},
    {"model.language_model.", "model."},
    {"model.vision_tower.", "vision_tower."},
    {"model.vision_tower.", "vision_tower.vision_model."},
    {"model.visual.", "visual."},
    {"model.multi_modal_projector.", "multi_modal_projector."},
    {"model.image_newline", "image_newline"},
});

}  // namespace

std::map<std::string, std::string> published_names(std::span<const NamedTensor> live,
                                                   std::span<const NamedTensor> published) {
  std::set<std::string> unmatched;
  for (const NamedTensor& weight : published) unmatched.insert(weight.name);
  std::vector<std::string> unknown;
  for (const NamedTensor& weight : live) {
    if (unmatched.erase(weight.name) == 0) unknown.push_back(weight.name);
  }
  std::map<std::string, std::string> names;
  for (const std::string& name : unknown) {
    for (const auto& [live_start, published_start] : kPublishedPrefixes) {
      if (names.contains(name) || !name.starts_with(live_start)) continue;
      if (auto match =
              unmatched.extract(std::string(published_start) + name.substr(live_start.size())))
        names.emplace(name, std::move(match.value()));
    }
  }
  return names;
}

}  // namespace reshard
