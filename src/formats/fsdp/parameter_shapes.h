// The names and shapes that LOCAL files lack, from the user or from an optimizer's state.
#pragma once

#include <string>
#include <vector>

#include "base/location.h"
#include "core/state_dict.h"

namespace reshard {

struct ParameterShapes {
  struct Entry {
    std::string name;
    Dims shape;
    /// The key of its flat buffer; empty if that is to be told from the name.
    std::string unit;
  };

  /// For messages; empty if there is no source.
  std::string source;
  std::vector<Entry> entries;
  /// Whether the entries of each unit are in the order of its buffer.
  bool is_ordered = false;
};

/// The file is JSON: {"<module>._flat_param": [[name, shape], ...], ...}.
ParameterShapes read_shapes_file(const Location& path);

/// The slots give the shapes, and the groups the order.
ParameterShapes shapes_from_optimizer(StateDict leaves, const Location& where);

}  // namespace reshard
