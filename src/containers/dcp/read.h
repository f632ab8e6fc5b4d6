// A folder written by torch.distributed.checkpoint, in any of its variants.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/checkpoint.h"

namespace reshard {

/// Whether a file of this name is part of a DCP.
bool is_dcp_file(std::string_view name);

struct DcpContents {
  StateDict leaves;
  /// Its format, detail and path are the caller's to set.
  Origin origin;
  Notes notes;
};

/// Reads the metadata and checks that the data files are there; their items wait until needed.
DcpContents read_dcp(const Location& folder);

struct DcpSalvage {
  /// What is missing or damaged of a tensor reads as zeros.
  StateDict leaves;
  std::vector<Error> problems;
  /// Data files that the metadata do not name.
  std::vector<Location> surplus;
  /// Those of the metadata.
  std::set<std::string> globals;
};

/// The same, but goes on past all that it can. Tensors are given only `with_items`.
DcpSalvage salvage_dcp(const Location& folder, bool with_items);

}  // namespace reshard
