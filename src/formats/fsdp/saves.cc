#include "formats/fsdp/saves.h"

#include <algorithm>

#include "base/text.h"

namespace reshard {
namespace {

using Form = FsdpSave::Form;

/// The numbers in a name, where the "_#" after the stem may be absent and then counts as zero.
std::optional<Dims> match_indexed(const std::string& stem, const std::string& rest,
                                  std::string_view name) {
  if (std::optional<Dims> numbers = match_numbered(stem + rest, name)) {
    numbers->insert(numbers->begin(), 0);
    return numbers;
  }
  return match_numbered(stem + "_#" + rest, name);
}

FsdpSave rank_file(const std::string& name, int64_t index, int64_t least_ranks) {
  const size_t dot = name.rfind('.');
  return {.form = Form::kPerRank,
          .index = index,
          .before_rank = name.substr(0, name.find_last_not_of("0123456789", dot - 1) + 1),
          .after_rank = name.substr(dot),
          .least_ranks = least_ranks,
          .is_verl = name.ends_with(".pt")};
}

std::optional<FsdpSave> parse(const Folder& folder, const std::string& name,
                              const std::string& stem, const std::string& verl_stem) {
  const auto after = [](int64_t rank) { return std::min(rank, INT64_MAX - 1) + 1; };
  if (const auto numbers = match_numbered(stem + "_#", name); numbers && is_folder(folder / name)) {
    return FsdpSave{.form = Form::kSharded, .index = (*numbers)[0]};
  }
  if (const auto numbers = match_indexed(stem, ".bin", name)) {
    return FsdpSave{.form = Form::kFull, .index = (*numbers)[0]};
  }
  if (const auto numbers = match_indexed(stem, "_rank#.bin", name)) {
    return rank_file(name, (*numbers)[0], after((*numbers)[1]));
  }
  if (const auto numbers = match_numbered(verl_stem + "_world_size_#_rank_#.pt", name)) {
    return rank_file(name, 0, std::max((*numbers)[0], after((*numbers)[1])));
  }
  return std::nullopt;
}

std::vector<FsdpSave> find_saves(const Folder& folder, std::initializer_list<const char*> stems,
                                 const std::string& verl_stem) {
  std::vector<FsdpSave> saves;
  for (const std::string& name : folder.names) {
    std::optional<FsdpSave> save;
    for (const char* stem : stems) {
      if (!save) save = parse(folder, name, stem, verl_stem);
    }
    if (!save) continue;
    auto set = std::ranges::find(saves, save->before_rank, &FsdpSave::before_rank);
    if (save->form != Form::kPerRank || set == saves.end()) set = saves.insert(saves.end(), *save);
    set->folder = (folder / name).parent_path();
    set->names.push_back(name);
    set->least_ranks = std::max(set->least_ranks, save->least_ranks);
  }
  return saves;
}

}  // namespace

std::vector<FsdpSave> find_model_saves(const Folder& folder) {
  std::vector<FsdpSave> saves =
      find_saves(folder, {"pytorch_model_fsdp", "pytorch_model"}, "model");
  // The old name for FULL is also the name of an export. Only an optimizer or a second model
  // beside it, and no save under the new names, make it a training checkpoint.
  const auto has_export_name = [](const FsdpSave& save) {
    return save.form == Form::kFull && !save.names[0].starts_with("pytorch_model_fsdp");
  };
  if (!std::ranges::all_of(saves, has_export_name) ||
      !(folder.has("optimizer.bin") || folder.has("pytorch_model_1.bin"))) {
    std::erase_if(saves, has_export_name);
  }
  return saves;
}

std::vector<FsdpSave> find_optimizer_saves(const Folder& folder) {
  return find_saves(folder, {"optimizer"}, "optim");
}

}  // namespace reshard
