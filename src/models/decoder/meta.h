// Llama as Meta publishes it.
#pragma once

#include "models/decoder/architecture.h"
#include "state/settings.h"

namespace reshard {

Architecture architecture_in_params(const Settings& params);

/// To the names in architecture.h.
void from_meta(std::vector<Parameter>& parameters, const Architecture& architecture);

}  // namespace reshard
