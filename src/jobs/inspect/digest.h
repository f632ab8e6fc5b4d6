// Fingerprints that depend on the values alone. docs/reliability.md defines them.
#pragma once

#include "engine/read/scanner.h"
#include "jobs/locate/locate.h"

namespace reshard {

struct PartDigest {
  std::string part;
  std::string digest;
  /// Each name and its digest, in the order of the names' bytes.
  std::map<std::string, std::string> tensors;
};

std::vector<PartDigest> digest(const fs::path& checkpoint, const SourceOptions& options,
                               const ScanSettings& settings);

}  // namespace reshard
