// Finds keys in a saved optimizer that no known release of Megatron writes.
#pragma once

#include <set>

#include "core/checkpoint.h"

namespace reshard {

/// Collects the unknown keys from each of the places where an optimizer is saved.
class UnknownKeys {
 public:
  /// `saved` is the "optimizer" of a rank's file or of the common state.
  void look_in_optimizer(Value saved, const std::string& file);
  /// `saved` is the root of a distrib_optim.pt.
  void look_in_buffers(Value saved, const std::string& file);
  /// `saved` is the `content_metadata` of torch_dist.
  void look_in_metadata(Value saved, const std::string& file);
  /// `item` is an item of torch_dist that belongs to a rank's flat buffers.
  void look_at_item(const std::string& key, const Leaf& item, const std::string& file);

  /// The error for the first unknown key that could describe a layout, if there is one.
  const std::optional<Error>& refusal() const { return refusal_; }
  /// Runs `place`. If that throws and there is a refusal, throws the refusal as the likely cause.
  void place_state(const std::function<void()>& place) const;
  /// Makes the optimizer's state unreadable if there is a refusal. Else notes the harmless keys.
  void apply_to(Checkpoint& checkpoint) const;

 private:
  void look_in(Value mapping, std::initializer_list<std::string_view> known,
               const std::string& file);
  /// Looks only at lists and dicts. A group's single values are settings, which are always carried.
  void look_in_groups(Value inner, const std::string& file);
  void add(std::string_view key, bool could_be_layout, const std::string& file);

  std::optional<Error> refusal_;
  std::set<std::string> harmless_;
};

}  // namespace reshard
