// Reads and writes the config.json of transformers, by the keys in the table of families.
#pragma once

#include "models/families/families.h"
#include "state/settings.h"

namespace reshard {

/// Reads a file of settings by its keys. `features` are those that every model with such a file
/// has.
Architecture read_keys(const Settings& settings, const ConfigKeys& keys, Features features);

/// Gives the family that a config.json names, and throws if that is not one of the table's.
const ModelFamily& family_in_config(const Settings& config);
Architecture architecture_in_config(const Settings& config);

/// Makes a config.json. It has as much of the model as is known and as the family has keys for.
Document config_for(const ModelFamily& family, const Architecture& model);

/// Gives a config.json the vocabulary and the layers of multi-token prediction that a run has, and
/// the GELU that it used. Gives nothing if the file has those already.
std::optional<Document> corrected_config(const Settings& config, const Architecture& model,
                                         Notes& notes);

}  // namespace reshard
