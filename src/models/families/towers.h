// The vision towers of multimodal models, in transformers and in Megatron-Bridge.
#pragma once

#include "models/families/families.h"
#include "state/settings.h"

namespace reshard {

/// Removes the parameters of a tower, under either framework's names, and returns them.
std::vector<Parameter> take_tower(std::vector<Parameter>& parameters);

/// Translates a tower's parameters. In Megatron they have Transformer Engine's names. `config` is
/// the model's config.json. Both throw if a tensor is unknown, or if one of the tower's layers is
/// lost.
void tower_to_transformers(Tower tower, const Settings& config, std::vector<Parameter>& parameters);
void tower_to_megatron(Tower tower, const Settings& config, std::vector<Parameter>& parameters);

}  // namespace reshard
