// Two more descriptions of a model, which are only read: Meta's and ModelScope's.
#pragma once

#include "models/families/config.h"

namespace reshard {

/// Reads the params.json of a Llama as Meta publishes it.
Architecture architecture_in_params(const Settings& params);

/// Gives the tensors of such a Llama, or of torchtitan's, the common names and order of rows.
void from_meta(std::vector<Parameter>& parameters, const Architecture& model);

/// Reads the config.json of ModelScope's GPT-3. Gives nothing if the file is another model's.
std::optional<Architecture> architecture_in_modelscope_config(const Settings& config);

}  // namespace reshard
