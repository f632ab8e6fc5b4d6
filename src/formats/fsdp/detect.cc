#include "formats/fsdp/detect.h"

#include <algorithm>

#include "formats/fsdp/read.h"

namespace reshard {
namespace {

using Form = FsdpSave::Form;

/// A folder that was saved into in two ways has an optimizer for each.
std::optional<FsdpSave> optimizer_of(const FsdpSave& model, std::vector<FsdpSave> optimizers) {
  std::erase_if(optimizers, [&](const FsdpSave& optimizer) {
    return optimizer.index != model.index || optimizer.is_verl != model.is_verl ||
           (model.is_verl && optimizer.least_ranks != model.least_ranks);
  });
  if (optimizers.empty()) return std::nullopt;
  const auto alike = std::ranges::find(optimizers, model.form, &FsdpSave::form);
  return alike != optimizers.end() ? *alike : optimizers.front();
}

std::pair<const char*, const char*> format_and_detail(Form form) {
  switch (form) {
    case Form::kSharded: return {"fsdp", "FSDP, SHARDED_STATE_DICT"};
    case Form::kFull: return {"fsdp-full", "FSDP, FULL_STATE_DICT"};
    case Form::kPerRank: break;
  }
  return {"fsdp-ranks", "FSDP, one file per rank"};
}

}  // namespace

std::vector<Candidate> detect_fsdp(const Folder& folder) {
  const std::vector<FsdpSave> optimizers = find_optimizer_saves(folder);
  std::vector<Candidate> candidates;
  for (const FsdpSave& model : find_model_saves(folder)) {
    const std::optional<FsdpSave> optimizer = optimizer_of(model, optimizers);
    const auto [format, detail] = format_and_detail(model.form);
    candidates.push_back(
        {.path = model.path(),
         .format = format,
         .detail = detail,
         .priority = Candidate::Priority::kTraining,
         .model_index = model.index,
         .members = model.names,
         .companions = optimizer ? optimizer->names : std::vector<std::string>(),
         .inner_files = {".metadata", "__[0-9]*.metadata", "__[0-9]*_[0-9]*.distcp"},
         .takes_key = true,
         .read = std::bind_front(read_fsdp, model, optimizer)});
  }
  return candidates;
}

}  // namespace reshard
