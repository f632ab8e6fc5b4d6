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

/// Throws unless transformers would build a model with these features from the config.json.
void require_features_of(const Settings& config, const Architecture& model);

/// Makes a config.json. Throws if that needs a setting that the source does not record.
Document config_for(const Architecture& model);

}  // namespace reshard
