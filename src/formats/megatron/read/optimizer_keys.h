// Which keys the known releases of Megatron put into a saved optimizer.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "core/checkpoint.h"

namespace reshard {

/// Collects the other keys, from each of the places where an optimizer is saved.
class UnknownKeys {
 public:
  /// The "optimizer" of a rank's file or of the common state.
  void look_in_optimizer(Value saved, const std::string& file);
  /// The root of distrib_optim.pt.
  void look_in_buffers(Value saved, const std::string& file);
  /// The `content_metadata` of torch_dist.
  void look_in_metadata(Value saved, const std::string& file);
  /// An item of torch_dist that belongs to a rank's flat buffers.
  void look_at_item(const std::string& key, const Leaf& item, const std::string& file);

  /// Set once there is a key that could describe a layout.
  const std::optional<Error>& refusal() const { return refusal_; }
  /// Runs `place`. If the state does not fit its parameters, the refusal says why, if there is one.
  void place_state(const std::function<void()>& place) const;
  /// Withholds the optimizer's state if there is a refusal, and else notes any harmless keys.
  void apply_to(Checkpoint& checkpoint) const;

 private:
  void look_in(Value mapping, std::initializer_list<std::string_view> known,
               const std::string& file);
  /// A group's single values are settings, which are carried whatever they are called.
  void look_in_groups(Value inner, const std::string& file);
  void add(std::string_view key, bool could_be_layout, const std::string& file);

  std::optional<Error> refusal_;
  std::set<std::string> harmless_;
};

}  // namespace reshard
