// The keys of a config.json that tell a model's layers apart.
#pragma once

#include "models/families/keys.h"
#include "state/settings.h"

namespace reshard {

/// Sets the model's lists of layers and its window, and for a hybrid its pattern.
void read_layer_keys(const Settings& config, const ConfigKeys& keys, Architecture& model);

/// Adds the keys to the dict `config`. A list that its key cannot hold is written as far as it can.
void write_layer_keys(const Architecture& model, const ConfigKeys& keys, Arena& arena,
                      Value config);

}  // namespace reshard
