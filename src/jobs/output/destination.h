// Finds what is in an output's way. A file is only ever displaced if it has the name of a new file,
// or if it is provably part of an earlier checkpoint that would be loaded with the new one.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// What the output folder already holds. Each entry is a path relative to that folder.
struct Destination {
  /// The files that the output replaces, or that would hide it. They are removed in this order.
  std::vector<std::string> displaced;
  /// The files that the output would hide from transformers. They stay.
  std::vector<std::string> hidden;
  /// All other entries, if the output is meant to have a folder of its own. They stay.
  std::vector<std::string> kept;
  /// Set if the source is about to be removed, so that the output must be read back first.
  bool is_only_copy = false;
  /// Set by drop-in replacements for other tools, which replace files without being told to.
  bool is_forced = false;
};

/// Lists what is in the way. The job calls it again once no other job can change the folder.
using DestinationFinder = std::function<Destination()>;

/// Resolves each ".." that follows a folder which does not exist yet. Such a path would look free,
/// even if there are files where it leads.
Location resolved_output(const Location& out);

/// Whether an output's path stands for one torch.save file, and not for a folder.
bool names_torch_file(const Location& out);

/// The name of the weights file that transformers looks for.
std::string model_file_name(WeightsFormat format);

/// Displaces only the files that have the name of one in the plan.
Destination files_destination(const Location& folder, const Plan& plan);

/// What is in `folder` that a file or shards called `name` would replace, hide or be hidden by.
Destination weights_destination(const Location& folder, const std::string& name);

/// What is in the way of a Hugging Face export: earlier weights, and files that would override the
/// new config or tokenizer.
Destination export_destination(const Location& folder, const Plan& plan);

/// What is in the way of a checkpoint that a job resumes from. `model_index` tells accelerate's
/// models apart, so that the other models stay.
Destination training_destination(const Location& folder, const Plan& plan, int64_t model_index);

}  // namespace reshard
