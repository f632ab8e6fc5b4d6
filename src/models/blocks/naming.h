// How a framework names and arranges the tensors of a model. One description gives the way to the
// common names of blocks.h, and the way back.
#pragma once

#include "models/blocks/architecture.h"
#include "models/blocks/fusion.h"

namespace reshard {

/// Renames by a table that can be read in both directions.
/// In each name, a '#' stands for a number, and a '@' for "weight" or "bias".
class NameMap {
 public:
  NameMap(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs = {});
  void add(std::string_view left, std::string_view right);

  /// Gives the right name of the first pair whose left name matches.
  std::optional<std::string> forward(std::string_view name) const;
  /// Gives the left name of the first pair whose right name matches.
  std::optional<std::string> backward(std::string_view name) const;

 private:
  std::vector<std::pair<std::string, std::string>> pairs_;
};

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
