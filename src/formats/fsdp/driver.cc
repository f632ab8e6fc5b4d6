#include "formats/fsdp/driver.h"

#include <algorithm>

#include "formats/fsdp/saves.h"
#include "state/adapter.h"
#include "transforms/for_target.h"

namespace reshard {
namespace {

using Form = FsdpSave::Form;

/// Finds a model's optimizer. A folder with saves in two forms has an optimizer for each.
std::optional<FsdpSave> optimizer_of(const FsdpSave& model, std::vector<FsdpSave> optimizers) {
  std::erase_if(optimizers, [&](const FsdpSave& optimizer) {
    return optimizer.index != model.index || optimizer.is_verl != model.is_verl ||
           (model.is_verl && optimizer.least_ranks != model.least_ranks);
  });
  if (optimizers.empty()) return std::nullopt;
  const auto alike = std::ranges::find(optimizers, model.form, &FsdpSave::form);
  return alike != optimizers.end() ? *alike : optimizers.front();
}

std::pair<FormatInfo, const char*> format_and_detail(Form form) {
  if (form == Form::kSharded) return {kFsdpFormat, "FSDP, SHARDED_STATE_DICT"};
  if (form == Form::kFull) return {kFsdpFullFormat, "FSDP, FULL_STATE_DICT"};
  return {kFsdpRanksFormat, "FSDP, one file per rank"};
}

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
         .takes_shapes = model.form == Form::kPerRank,
         .read = std::bind_front(read_fsdp, model, optimizer)});
  }
  return candidates;
}

template <const FormatInfo& kFormat>
Checkpoint adapt_to_fsdp(Checkpoint source, const WriteOptions& options) {
  Translation translation = options.translation();
  const Checkpoint* like = translation.like;
  // If `like` is a save of the adapter, `name_adapter` takes the names from it later.
  if (like != nullptr && like->origin.format.is_of_accelerate && is_adapter(source.weights()) &&
      is_adapter(like->weights()))
    translation.like = nullptr;
  // A save of verl's is of use even if it has the same names, since it shows the mesh.
  translation.is_like_of_use =
      kFormat == kFsdpRanksFormat && like != nullptr && like->origin.format == kFormat;
  return adapt_to_pytorch(std::move(source), kFormat, like, translation);
}

template <const FormatInfo& kFormat>
Target fsdp_target(Format id) {
  return {.format = kFormat,
          .id = id,
          .options = {option::kDp, option::kVocabSize, option::kLike},
          .like_optimizer = PartsToRead::Need::kIfClear,
          .adapt = adapt_to_fsdp<kFormat>,
          .write = [](const Checkpoint& checkpoint, const WriteOptions& options) {
            return write_fsdp(kFormat, checkpoint, options);
          }};
}

}  // namespace

FormatDriver fsdp_driver() {
  Target ranks = fsdp_target<kFsdpRanksFormat>(Format::kFsdpRanks);
  ranks.write = write_fsdp_ranks;
  return {detect_fsdp,
          {fsdp_target<kFsdpFormat>(Format::kFsdp), fsdp_target<kFsdpFullFormat>(Format::kFsdpFull),
           ranks}};
}

}  // namespace reshard
