#pragma once

#include "jobs/inspect/inspect.h"

namespace reshard::cli {

/// A row for each stretch of the model and a column for each file, or for several if they are many.
std::string drawing_of(const RankMap& map, std::string_view part);

}  // namespace reshard::cli
