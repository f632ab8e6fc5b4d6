// Sorts the leaves of saved trees into the weights, the optimizer and the rest of a Checkpoint.
#pragma once

#include <string>

#include "core/checkpoint.h"

namespace reshard {

/// What a job wants of a checkpoint. What it does not want is not opened, and cannot get in its
/// way.
struct PartsToRead {
  enum class Need : uint8_t {
    kNo,
    kIfClear,  ///< Left out, with a note, if a choice would be needed. No settings are read.
    kYes,
  };

  /// What is known of the order of an optimizer that has positions for names.
  enum class Order : uint8_t {
    kUnknown,
    kModel,          ///< The user says that it is the model's. It is an error if that cannot be.
    kModelIfItFits,  ///< It is the model's, provided that the counts and the shapes agree.
  };

  Need weights = Need::kYes;
  Need optimizer = Need::kNo;
  /// Whether to read an optimizer if it keeps the master weights.
  bool master = false;
  Order order = Order::kUnknown;
  /// The user's choice of subtree: the weights, or one of several optimizers.
  std::string key;
  /// If set, a reader whose model-parallel degrees are these, where they are given, may leave its
  /// ranks apart. That needs no partition rules.
  std::optional<Degrees> kept_degrees;
};

/// Takes a tree that holds the weights, and perhaps more. `where` is its file, for messages.
void add_model_tree(Checkpoint& checkpoint, StateDict leaves, const PartsToRead& wanted,
                    std::string_view where);

/// Takes a tree that holds an optimizer, once the weights are in.
void add_optimizer_tree(Checkpoint& checkpoint, StateDict leaves, const PartsToRead& wanted,
                        std::string_view where);

/// The same as below, for an optimizer that also keeps the master weights.
bool wants_master_at(Checkpoint& checkpoint, const PartsToRead& wanted, const Location& path);

/// Says whether to read an optimizer that is saved apart, at `path`, and notes it if not.
bool wants_optimizer_at(Checkpoint& checkpoint, const PartsToRead& wanted, const Location& path);

}  // namespace reshard
