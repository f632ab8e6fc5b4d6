// How a framework names and arranges the tensors of a model. One description gives the way to the
// common names of blocks.h, and the way back.
#pragma once

#include "models/blocks/blocks.h"
#include "models/blocks/expert_stack.h"

namespace reshard {

/// Renames by a table that can be read in both directions. In each name, a '#' stands for a number,
/// a '@' for "weight" or "bias", and a final '*' for any rest.
class NameMap {
 public:
  NameMap(std::initializer_list<std::pair<std::string_view, std::string_view>> pairs = {});
  void add(std::string_view left, std::string_view right) { pairs_.emplace_back(left, right); }

  /// Gives the right name of the first pair whose left name matches.
  std::optional<std::string> forward(std::string_view name) const;
  /// Gives the left name of the first pair whose right name matches.
  std::optional<std::string> backward(std::string_view name) const;

 private:
  std::vector<std::pair<std::string, std::string>> pairs_;
};

/// Projections that a framework keeps in one tensor. The table of blocks has their sizes.
struct FusedModule {
  std::string name;
  std::vector<std::string> members;
  /// If this is set, the rows are that many groups, each with a stretch of every member.
  Size groups = nullptr;
  bool has_member_axis = false;
};

/// In each map, the framework's names are on the left. On the right are the common names, or those
/// of `fusions` and `stacks`.
struct Naming {
  /// These are whole names, and are tried first.
  NameMap names;
  /// What comes before the number of a layer.
  std::string_view layers = kLayerStack;
  /// The same for multi-token prediction. It is empty if those layers count on after the others.
  std::string_view mtp_layers;
  /// These are the names after a layer's number.
  NameMap in_layers;
  std::vector<FusedModule> fusions;
  std::vector<ExpertStack> stacks;
  /// Whether `stacks` are only for reading, or for all layers but those of multi-token prediction.
  enum class Stacking : uint8_t { kAlways, kNever, kUnlessMtp } stacking = Stacking::kAlways;

  /// Whether a name in a layer is known only if `in_layers` has it.
  bool lists_all_names = false;
  /// Whether the matrices in the layers are stored as [inputs, outputs].
  bool is_transposed = false;
  /// Whether some files have the matrices in `stacks` transposed, which only their shapes show.
  bool may_transpose_stacks = false;
  /// Whether the rows of queries and keys that are rotated together are neighbours.
  bool has_rotary_pairs = false;
  /// Whether multi-token prediction takes the hidden state first, and the embedding second.
  bool has_hidden_state_first = false;
  /// Whether the bias for choosing experts is stored as a matrix of one row.
  bool has_expert_bias_row = false;
  /// A start of the names that some files leave out.
  std::string_view optional_prefix;

  /// Both directions leave a parameter that they do not know as it is.
  void to_common(std::vector<Parameter>& parameters, const Architecture& model) const;
  void from_common(std::vector<Parameter>& parameters, const Architecture& model) const;
};

}  // namespace reshard
