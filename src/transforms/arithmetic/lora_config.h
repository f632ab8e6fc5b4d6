// What an adapter_config.json says about merging its adapter.
#pragma once

#include "state/settings.h"

namespace reshard {

class LoraConfig {
 public:
  /// Throws for any method but LoRA, and for each field that is set and not known, unless it is
  /// among the `ignored`. `has_own_base` says that the base was saved from the same live model.
  LoraConfig(Settings settings, std::span<const std::string> ignored, bool has_own_base);

  const Settings& settings() const { return settings_; }

  // These take the name of an adapted module, or of a parameter that is itself a target.
  int64_t rank_of(const std::string& target) const;
  /// The factor by which the product of the two matrices is multiplied.
  double scale_of(const std::string& target) const;

  /// Whether `target_parameters` names this parameter.
  bool targets_parameter(std::string_view name) const;
  /// Whether the config demands an adapter on this module. It is false where that is not certain.
  bool surely_targets(std::string_view module) const;
  /// Whether a tensor lies in one of the `modules_to_save`.
  bool saves_whole(std::string_view name) const;
  /// Whether peft has given a copy, or the factors, of one tied module to its twins too.
  bool ties_copies() const;
  bool ties_factors() const;
  /// How the name of transformers' class for the task ends, if that class has a head of its own.
  std::string_view class_ending() const;
  /// The tokens that a module has trained, in the order of its rows for them.
  Dims tokens_of(std::string_view module) const;

 private:
  /// The first value of a dict whose key, a regular expression, matches the end of `target`.
  Settings setting_for(const std::string& target, std::string_view patterns,
                       std::string_view key) const;

  Settings settings_;
};

}  // namespace reshard
