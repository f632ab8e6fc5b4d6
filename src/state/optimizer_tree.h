// torch.optim's state dict within a saved tree, in its two spellings:
//
//   nested:  <root> / state / <parameter> / <slot>,  <root> / param_groups / <n> / <setting>
//   flat:    <root> / state.<parameter>.<slot>,      <root> / param_groups.<parameter>.<setting>
#pragma once

#include <map>
#include <vector>

#include "core/checkpoint.h"

namespace reshard {

/// The keys under which optimizers lie.
std::vector<KeyPath> find_optimizers(std::span<const Leaf> leaves);

/// Moves the leaves of the optimizer at `root` out of `leaves`.
StateDict extract_optimizer(StateDict& leaves, const KeyPath& root);

/// In a DCP each setting costs a read. Only state that is kept by position needs the groups.
void drop_groups_if_named(StateDict& leaves, size_t depth);

/// Some optimizers keep their step as a plain number. Unset for any other value.
std::optional<Tensor> scalar_of(Value value);

struct SavedOptimizer {
  struct State {
    std::string parameter;
    std::vector<NamedTensor> slots;
  };

  std::vector<State> states;
  /// The float32 copies that mixed precision keeps, by the names or positions in the groups.
  std::map<std::string, Tensor> masters;
  Optimizer optimizer;
};

/// `leaves` are one optimizer's, and its root has `depth` keys. Throws Malformed.
SavedOptimizer parse_optimizer(std::span<const Leaf> leaves, size_t depth);

}  // namespace reshard
