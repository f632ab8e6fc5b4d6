// torch.optim's state dict within a saved tree, in its two spellings:
//
//   nested:  <root> / state / <parameter> / <slot>,  <root> / param_groups / <n> / <setting>
//   flat:    <root> / state.<parameter>.<slot>,      <root> / param_groups.<parameter>.<setting>
#pragma once

#include "core/checkpoint.h"
#include "state/assemble.h"

namespace reshard {

/// The root of each optimizer in a saved tree.
std::vector<KeyPath> find_optimizers(std::span<const Leaf> leaves);

/// Moves the leaves of the optimizer at `root` out of `leaves`.
StateDict extract_optimizer(StateDict& leaves, const KeyPath& root);

/// Removes an optimizer's param_groups from its leaves, unless its state is keyed by position and
/// so needs them. In a DCP each setting costs a read. `depth` is the number of keys in its root.
void drop_groups_if_named(StateDict& leaves, size_t depth);

/// A Python int, float or bool as a scalar tensor, since some optimizers keep their step as a plain
/// number. Unset for any other value.
std::optional<Tensor> scalar_of(Value value);

/// An optimizer's state dict, parsed but not yet matched with the model's weights.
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

/// Parses the leaves of one optimizer, whose root has `depth` keys. Throws Malformed.
SavedOptimizer parse_optimizer(std::span<const Leaf> leaves, size_t depth);

/// Gives each parameter of `checkpoint` its optimizer state. State for which the model has no
/// weight becomes a parameter of its own. State that is keyed by position gets the weights' names
/// only if the master weights, the shapes or `order` determine them.
void attach_optimizer(Checkpoint& checkpoint, SavedOptimizer saved, PartsToRead::Order order);

/// Gives the settings in which two groups agree, or nothing if they differ in one that `of_job`
/// has. The job reads no others, such as Megatron's mark on the groups of experts.
std::optional<Document> shared_settings(const Document& one, const Document& other, Value of_job);

}  // namespace reshard
