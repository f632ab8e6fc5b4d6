// What an adapter_config.json says about merging its adapter.
#pragma once

#include <set>

#include "state/settings.h"
#include "transforms/arithmetic/module_patterns.h"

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
  bool ties_copies() const { return ties_copies_; }
  bool ties_factors() const { return ties_factors_; }
  /// How the name of transformers' class for the task ends, if that class has a head of its own.
  std::string_view class_ending() const;
  /// The tokens that a module has trained, in the order of its rows for them.
  Dims tokens_of(std::string_view module) const;

 private:
  /// Reads the settings that name modules, so that no tensor has to go through them again.
  void index_names();
  /// The value of the first of the patterns that matches `target`, or else the setting `key`.
  Settings setting_for(const std::string& target, const ModulePatterns& patterns,
                       std::string_view patterns_key, std::string_view key) const;

  Settings settings_;
  ModulePatterns rank_patterns_;
  ModulePatterns alpha_patterns_;
  /// The names in `target_modules` and in `target_parameters`.
  std::set<std::string_view> modules_;
  std::set<std::string_view> parameters_;
  /// The names in `modules_to_save`, each with a dot after it.
  std::vector<std::string> saved_whole_;
  bool ties_copies_ = false;
  bool ties_factors_ = false;
};

}  // namespace reshard
