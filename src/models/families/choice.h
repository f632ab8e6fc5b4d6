// Finds the family that a model belongs to.
//
// A family fits if transformers would compute the same from its config.json. To find that out, the
// file is written, read back and compared, so no setting can be lost on the way.
#pragma once

#include "models/blocks/differences.h"
#include "models/families/config.h"

namespace reshard {

/// Compares a model that `check_shapes` has completed with what transformers would build from a
/// config.json.
Discrepancies discrepancies_with(const Settings& config, const Architecture& model);

/// Gives only those in which one of the two has a block that the other lacks.
Discrepancies block_discrepancies(const Settings& config, const Architecture& model);

/// Gives the first family that fits. If none does, gives the first that fits but for the `ignored`
/// settings. Failing that, it throws an error that lists what keeps the closest one from fitting.
const ModelFamily& family_for(Architecture model, std::span<const std::string> ignored);

/// Throws if a config.json would need a setting that the model's source does not record.
void require_recorded_settings(const Architecture& model);

/// Gives the hint for an error that lists these discrepancies of a model.
Message hint_for(const Discrepancies& discrepancies, const Architecture& model);

}  // namespace reshard
