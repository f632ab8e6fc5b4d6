// A live model lists a tied weight under each of its names. Its files have it only once.
#pragma once

#include "models/transformers/model.h"

namespace reshard::transformers {

/// Adds the names that the config ties to a live parameter, and returns them.
std::vector<std::string> restore_ties(const Model& model, std::vector<Parameter>& parameters);

struct DroppedTies {
  /// Each name that was left out, with the name that stands for it.
  std::vector<std::pair<std::string, std::string>> dropped;
  /// Each section of the config that must no longer tie its weights, with two names that differ.
  std::map<std::string, std::pair<std::string, std::string>> untied;
};

/// Leaves out the second names of live parameters, as save_pretrained does. If two weights that a
/// section ties differ, all of that section's weights stay, since vLLM would load only one.
DroppedTies drop_ties(const Model& model, std::vector<Parameter>& parameters);

/// The patterns of the tensors that some layers share, if the table does not tell which layers.
std::vector<std::string> unknown_ties(const Model& model);

}  // namespace reshard::transformers
