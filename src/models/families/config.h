// The files that describe a model. The config.json of transformers is read and written, by the keys
// in the table of families. Those of Meta and ModelScope are only read.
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

/// Reads the params.json of a Llama as Meta publishes it.
Architecture architecture_in_params(const Settings& params);

/// Gives the tensors of such a Llama, or of torchtitan's, the common names and order of rows.
void from_meta(std::vector<Parameter>& parameters, const Architecture& model);

/// Reads the config.json of ModelScope's GPT-3. Gives nothing if the file is another model's.
std::optional<Architecture> architecture_in_modelscope_config(const Settings& config);

}  // namespace reshard
