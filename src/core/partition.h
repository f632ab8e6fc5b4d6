// How tensor parallelism cuts a tensor, and the rules that say so by its name.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace reshard {

/// Along `axis` the whole tensor is a row of sections, such as the queries, keys and values of a
/// fused weight. A rank holds its equal part of each section, end to end.
struct Cut {
  /// Unset if every rank holds all of it.
  std::optional<size_t> axis;
  /// The sections' lengths in proportion to each other.
  Dims sections{1};
  /// Whether saved parts may differ in length along the axis.
  bool may_be_uneven = false;

  /// The largest number of ranks for a tensor of this shape; any that divides it will do too. Zero
  /// if there is no limit. Throws Malformed if the shape does not have these sections.
  int64_t most_parts(const Dims& shape) const;
  /// Requires that `parts` divides `most_parts`.
  Tensor part_of(const Tensor& whole, int64_t part, int64_t parts) const;
  /// The inverse. Requires an axis, and throws Malformed if the parts differ in type.
  Tensor join(std::span<const Tensor> parts) const;
};

struct Rule {
  /// Globs over whole names.
  std::vector<std::string> patterns;
  Cut cut;
  /// Whether it has a row for each token, and may be padded.
  bool is_vocabulary = false;
};

/// The first that matches, or null.
const Rule* find_rule(std::span<const Rule> rules, const std::string& name);

/// A glob that matches only this name.
std::string as_glob(std::string_view name);

}  // namespace reshard
