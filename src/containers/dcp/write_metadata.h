#pragma once

#include "containers/dcp/metadata.h"

namespace reshard {

/// Has only the fields and class names that torch 2.0 knows, which every later version still takes.
std::string pickle_dcp_metadata(const DcpMetadata& metadata);

}  // namespace reshard
