// FSDP1's LOCAL files. Each wrapped module, which FSDP calls a unit, has one key
// "<module>._flat_param". It holds the unit's flattened parameters, sharded over the ranks.
//
// With use_orig_params each parameter starts at a multiple of 16 bytes, the buffer is padded to a
// multiple of the ranks, and the files also hold each rank's flat piece of each parameter under the
// parameter's name. So they give names and sizes, but in neither case shapes.
#pragma once

#include "containers/torch/rank_files.h"

namespace reshard {

/// The names and shapes that LOCAL files lack, from the user or from an optimizer's state.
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

bool has_flat_params(const RankFiles& ranks);

/// Rebuilds the model's state dict. A tensor that `shapes` does not determine is unreadable, with
/// an error that asks for --shapes.
StateDict unflatten_params(RankFiles& ranks, const ParameterShapes& shapes);

}  // namespace reshard
