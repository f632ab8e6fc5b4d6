// How a framework names and arranges the tensors of a model. One description gives the way to the
// common names of blocks.h, and the way back.
#pragma once

#include "models/blocks/architecture.h"
#include "models/blocks/fusion.h"
#include "models/blocks/name_map.h"

namespace reshard {

struct Naming {
  /// The framework's names are on the left. On the right are the common names, or those of the
  /// modules of `fusions`.
  NameMap names;
  std::vector<Fusion> fusions;
  /// Whether the matrices in the layers are stored as [inputs, outputs].
  bool is_transposed = false;
  /// A start of the names that some files leave out.
  std::string_view optional_prefix;

  /// Both directions leave a parameter that they do not know as it is.
  void to_common(std::vector<Parameter>& parameters) const;
  void from_common(std::vector<Parameter>& parameters) const;
};

/// Gives the naming of Megatron's GPT model in the local spelling, as the table of blocks has it.
Naming megatron_naming(const Architecture& model);

}  // namespace reshard
