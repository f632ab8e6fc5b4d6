#include "jobs/output/destination.h"

#include <algorithm>

#include "base/text.h"
#include "containers/weight_files.h"
#include "formats/driver.h"
#include "formats/registry.h"
#include "storage/staging.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

using Names = std::set<std::string, decltype(&natural_less)>;
using enum SideFile;

bool writes(const Plan& plan, std::string_view name) {
  return std::ranges::count(plan.outputs, name, &Output::name) > 0;
}

Names planned_files_in(const Location& folder, const Plan& plan) {
  Names names(natural_less);
  for (const Output& output : plan.outputs) {
    if (is_present(folder / output.name)) names.insert(output.name);
  }
  return names;
}

/// The first link on the way to `file`, or else `file`. A job that wrote through a link would
/// change files in some other place, so the link itself is displaced.
std::string outermost_link_or_file(const Location& folder, const Path& file) {
  Path way;
  for (const Path& part : file) {
    way /= part;
    if (is_link(folder / way)) break;
  }
  return way;
}

/// The output's folder, as "", and each folder in it that gets files.
std::set<Path> folders_of(const Plan& plan) {
  std::set<Path> folders{""};
  for (const Output& output : plan.outputs) {
    for (Path inner = Path(output.name).parent_path(); !inner.empty(); inner = inner.parent_path())
      folders.insert(inner);
  }
  return folders;
}

Destination own_folder_without(const Location& folder, const Plan& plan, const Names& stale) {
  Names displaced(natural_less);
  for (const std::string& name : stale) displaced.insert(outermost_link_or_file(folder, name));
  for (const Path& inner : folders_of(plan)) {
    if (inner.empty() || !is_present(folder / inner)) continue;
    if (is_link(folder / inner) || !is_folder(folder / inner))
      displaced.insert(outermost_link_or_file(folder, inner));
  }
  Destination destination{.displaced = {displaced.begin(), displaced.end()}};
  std::ranges::stable_partition(destination.displaced, is_index_file);
  std::ranges::copy_if(Folder::list(folder).names, std::back_inserter(destination.kept),
                       [&](const std::string& name) { return !displaced.contains(name); });
  return destination;
}

/// Whether transformers would apply this file of an earlier export to the new one.
bool would_override(const std::string& name, const Folder& folder, const Plan& plan) {
  const SideFile kind = kind_of_side_file(name);
  if (kind == kModelSettings || kind == kModules) return writes(plan, "config.json");
  const bool has_new_tokenizer = std::ranges::any_of(plan.outputs, [](const Output& output) {
    return kind_of_side_file(output.name) == kVocabulary;
  });
  const bool has_old_tokenizer =
      folder.has("tokenizer_config.json") || folder.has("tokenizer.json");
  return has_new_tokenizer && has_old_tokenizer && is_of_tokenizer(name) &&
         (kind != kVocabulary || name.starts_with("tokenizer."));
}

/// Throws if a rank's folder also holds a user's files. It would have to stay for their sake, and
/// would then look like a broken part of the new checkpoint.
void require_emptied(const Location& folder, const Path& part, const Names& stale) {
  if (is_link(folder / part)) return;
  std::vector<std::string> others;
  for (const std::string& file : files_below(folder / part)) {
    if (!stale.contains(part / file)) others.push_back(file);
  }
  if (others.empty()) return;
  throw already_exists("{}: it is part of the checkpoint that is in the way, but also holds:",
                       folder / part)
      .with_details(others)
      .with_hint("move those away, or write somewhere else");
}

/// An export that lies in the folder needs its config and its tokenizer as they are.
void require_export_untouched(const Location& folder, const Candidate& model, const Plan& plan) {
  const std::vector<std::string> own = own_files(model, folder);
  const auto is_planned = [&](const std::string& name) { return writes(plan, name); };
  if (std::ranges::all_of(model.members, is_planned))
    return;  // It is an earlier output of this kind.
  std::vector<std::string> needed;
  for (const std::string& name : planned_files_in(folder, plan)) {
    if (kind_of_side_file(name) != kUnknown || std::ranges::count(own, name) > 0)
      needed.push_back(name);
  }
  if (needed.empty()) return;
  throw already_exists("{}: it is another model, and the output would replace files beside it:",
                       model.path)
      .with_details(needed)
      .with_hint("write somewhere else");
}

/// The files of the training checkpoints that lie in the folders that the plan writes to.
Names training_files_in(const Location& folder, const Plan& plan, int64_t model_index) {
  const std::set<Path> written = folders_of(plan);
  Names files(natural_less);
  std::set<Path> parts;
  for (const Path& inner : written) {
    if (!is_folder(folder / inner)) continue;
    for (const Candidate& old : detect_all(Folder::list(folder / inner))) {
      if (old.priority != Candidate::Priority::kTraining || old.model_index != model_index)
        continue;
      for (const Path file : own_files(old, folder / inner)) {
        files.insert(inner / file);
        if (file.has_parent_path()) parts.insert(inner / *file.begin());
      }
    }
  }
  for (const Path& part : parts) {
    if (!written.contains(part)) require_emptied(folder, part, files);
  }
  return files;
}

}  // namespace

Location resolved_output(const Location& out) {
  if (out.empty()) throw usage_error("the output's path is empty");
  Path resolved;
  for (const Path& part : out.path()) {
    const bool is_back_out =
        part == ".." && !resolved.empty() && !is_present(out.with_path(resolved));
    resolved = is_back_out ? resolved.parent_path() : resolved / part;
  }
  return out.with_path(resolved.empty() ? "." : resolved);
}

bool names_torch_file(const Location& out) {
  return !is_folder(out) && is_one_of(lowercase(out.extension()), {".bin", ".pt", ".pth", ".ckpt"});
}

std::string model_file_name(WeightsFormat format) {
  return format == WeightsFormat::kTorch ? "pytorch_model.bin" : "model.safetensors";
}

Destination files_destination(const Location& folder, const Plan& plan) {
  const Names names = planned_files_in(folder, plan);
  return {.displaced = {names.begin(), names.end()}};
}

Destination weights_destination(const Location& folder, const std::string& name) {
  Destination destination{.displaced = weight_files_in(folder, name)};
  // transformers takes safetensors if it finds both kinds.
  const std::string preferred = model_file_name(WeightsFormat::kSafetensors);
  const std::string fallback = model_file_name(WeightsFormat::kTorch);
  if (name == preferred) destination.hidden = weight_files_in(folder, fallback);
  if (name == fallback) {
    append(destination.displaced, weight_files_in(folder, preferred));
  }
  return destination;
}

Destination export_destination(const Location& folder, const Plan& plan) {
  if (!is_folder(folder)) return {};
  Names stale(natural_less);
  const auto add_weights = [&](std::initializer_list<const char*> whole_names) {
    for (const char* whole : whole_names)
      std::ranges::move(weight_files_in(folder, whole), std::inserter(stale, stale.end()));
  };
  add_weights({"adapter_model.safetensors", "adapter_model.bin"});
  // An adapter may lie beside its base, but an old adapter would be applied to a new model.
  if (!writes(plan, "adapter_model.safetensors")) {
    if (!stale.empty() && is_file(folder / "adapter_config.json"))
      stale.insert("adapter_config.json");
    if (std::ranges::any_of(plan.outputs, [](const Output& output) {
          return output.name.starts_with("diffusion_");
        })) {
      add_weights({"diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"});
    } else {
      add_weights({"model.safetensors", "pytorch_model.bin"});
    }
  }
  if (!stale.empty()) {
    const Folder listed = Folder::list(folder);
    for (const std::string& name : listed.names) {
      if (is_file(folder / name) && would_override(name, listed, plan)) stale.insert(name);
    }
  }
  stale.merge(planned_files_in(folder, plan));
  return own_folder_without(folder, plan, stale);
}

Destination training_destination(const Location& folder, const Plan& plan, int64_t model_index) {
  if (!is_folder(folder)) return {};
  for (const Candidate& old : detect_all(Folder::list(folder))) {
    if (old.priority != Candidate::Priority::kTraining && !old.format.name.empty())
      require_export_untouched(folder, old, plan);
  }
  Names stale = training_files_in(folder, plan, model_index);
  const bool has_old_run =
      !stale.empty() || std::ranges::any_of(planned_files_in(folder, plan), is_pointer_name);
  for (const std::string& name :
       has_old_run ? Folder::list(folder).names : std::vector<std::string>()) {
    const SideFile kind = kind_of_side_file(name);
    if ((kind == kPerRank || kind == kTrainingState) && is_file(folder / name)) stale.insert(name);
  }
  // Megatron would follow this file to an earlier iteration, whatever the new tracker says.
  if (writes(plan, kTrackerName) && is_present(folder / kLatestTrainStateName))
    stale.insert(kLatestTrainStateName);
  stale.merge(planned_files_in(folder, plan));
  return own_folder_without(folder, plan, stale);
}

}  // namespace reshard
