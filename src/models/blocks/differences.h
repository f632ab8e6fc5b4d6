// Compares two descriptions of a model.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard {

/// One way in which two models differ.
struct Discrepancy {
  /// Megatron's name for the setting, by which the user can have it ignored. It is empty if the
  /// tensors would not fit.
  std::string_view setting;
  std::string line;
};
using Discrepancies = std::vector<Discrepancy>;

/// Says what a feature is, and which of Megatron's settings turns it on.
struct FeatureInfo {
  Feature feature;
  std::string_view description;
  std::string_view setting;
  /// Whether it has tensors of its own, or changes the shapes of some.
  bool shows_in_tensors = false;
};

/// The features that a family must allow. The others are only a matter of spelling or of settings.
std::span<const FeatureInfo> distinguishing_features();
const FeatureInfo& info_of(Feature feature);

/// Compares the settings that both record. Features that show in the tensors are left out.
Discrepancies differences(const Architecture& left, const Architecture& right);

/// Gives the lines of the discrepancies whose settings are not among `ignored`.
std::vector<std::string> heeded(const Discrepancies& discrepancies,
                                std::span<const std::string> ignored);

}  // namespace reshard
