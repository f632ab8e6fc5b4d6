// The rotary positions in a config.json. transformers 5 keeps in `rope_parameters` what 4 has in
// `rope_theta` and `rope_scaling`.
#pragma once

#include "models/families/keys.h"
#include "state/settings.h"

namespace reshard {

void read_rope(const Settings& config, const ConfigKeys& keys, Architecture& model);

/// Adds to the dict `config` in the spelling of transformers 4, which 5 reads too.
void write_rope(const Architecture& model, const ConfigKeys& keys, Arena& arena, Value config);

}  // namespace reshard
