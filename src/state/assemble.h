// Sorts the leaves of saved trees into the weights, the optimizer and the rest of a Checkpoint.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The parts of a checkpoint that a job needs. Other parts are not opened, so a fault in them
/// cannot stop the job.
struct PartsToRead {
  enum class Need : uint8_t {
    kNo,
    kIfClear,  ///< Read without its settings, or left out with a note if it is ambiguous.
    kYes,
  };

  /// What is known of the order of an optimizer that keys its state by position, not by name.
  enum class Order : uint8_t {
    kUnknown,
    kModel,          ///< The user says that it is the model's order. A misfit is an error.
    kModelIfItFits,  ///< The model's order is assumed if the counts and the shapes agree.
  };

  Need weights = Need::kYes;
  Need optimizer = Need::kNo;
  /// Whether to read an optimizer that keeps the master weights, even if its state is not needed.
  bool master = false;
  Order order = Order::kUnknown;
  /// The user's choice of subtree: the weights, or one of several optimizers.
  std::string key;
  /// If this is set, a reader may leave its model-parallel ranks unjoined, which needs no partition
  /// rules. It does so only if each degree that is given here equals the checkpoint's.
  std::optional<Degrees> kept_degrees;
};

/// Adds a saved tree that holds the weights, and perhaps an optimizer and other state too. `where`
/// names its file in messages.
void add_model_tree(Checkpoint& checkpoint, StateDict leaves, const PartsToRead& parts,
                    std::string_view where);

/// Adds a saved tree that holds an optimizer. The checkpoint must already have its weights.
void add_optimizer_tree(Checkpoint& checkpoint, StateDict leaves, const PartsToRead& parts,
                        std::string_view where);

/// Like `should_read_optimizer_at`, but also true if only the optimizer's master weights are
/// needed.
bool should_read_masters_at(Checkpoint& checkpoint, const PartsToRead& parts, const Location& path);

/// Whether to read the optimizer that is saved on its own at `path`. If not, this adds a note.
bool should_read_optimizer_at(Checkpoint& checkpoint, const PartsToRead& parts,
                              const Location& path);

}  // namespace reshard
