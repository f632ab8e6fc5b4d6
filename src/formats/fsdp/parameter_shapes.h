// The names and shapes that LOCAL files lack, from the user or from an optimizer's state.
#pragma once

#include "core/state_dict.h"

namespace reshard {

struct ParameterShapes {
  struct Entry {
    std::string name;
    Dims shape;
    /// The key of its flat buffer. If this is empty, the buffer follows from the name.
    std::string buffer_key;
  };

  /// The file that the shapes are from, for messages. It is empty if there is none.
  std::string source;
  std::vector<Entry> entries;
  /// Whether the entries of each flat buffer are in the order in which they lie there.
  bool is_ordered = false;
};

/// Reads a JSON file of the form {"<module>._flat_param": [[name, shape], ...], ...}.
ParameterShapes read_shapes_file(const Location& path);

/// Takes the shapes from an optimizer's slots, and the order from its groups.
ParameterShapes shapes_from_optimizer(StateDict leaves, const Location& where);

}  // namespace reshard
