// The files in which Meta and ModelScope describe a model. They are only read.
#pragma once

#include "models/blocks/architecture.h"
#include "state/settings.h"

namespace reshard {

/// Reads the params.json of a Llama as Meta publishes it.
Architecture architecture_in_params(const Settings& params);

/// Reads the config.json of ModelScope's GPT-3. Gives nothing if the file is another model's.
std::optional<Architecture> architecture_in_modelscope_config(const Settings& config);

}  // namespace reshard
