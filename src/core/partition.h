// How tensor parallelism cuts a tensor, and the rules that say so by its name.
#pragma once

#include "core/tensor.h"

namespace reshard {

/// How ranks split one tensor. Along `axis` the whole tensor is a row of sections, such as the
/// queries, keys and values of a fused weight. A rank holds an equal part of each, end to end.
struct Cut {
  /// The axis that is split. Unset if every rank holds the whole tensor.
  std::optional<size_t> axis;
  /// The sections' lengths in proportion to each other.
  Dims sections{1};
  /// Whether saved parts may differ in length along the axis.
  bool may_be_uneven = false;

  /// The largest number of ranks for a tensor of this shape; any that divides it will do too. Zero
  /// if there is no limit. Throws Malformed if the shape does not have these sections.
  int64_t most_parts(const Dims& shape) const;
  /// The slice that rank `part` of `parts` holds. `parts` must divide `most_parts`.
  Tensor part_of(const Tensor& whole, int64_t part, int64_t parts) const;
  /// Joins the ranks' parts into the whole tensor. Throws Malformed if they do not fit together.
  Tensor join(std::span<const Tensor> parts) const;
};

/// Gives the cut for the tensors whose whole names match one of the glob `patterns`.
struct Rule {
  std::vector<std::string> patterns;
  Cut cut;
  /// Whether the tensor has a row for each token, and so may be padded.
  bool is_vocabulary = false;
};

/// The first rule that matches a tensor's name, or null.
const Rule* find_rule(std::span<const Rule> rules, const std::string& name);

/// A glob that matches only this name.
std::string as_glob(std::string_view name);

}  // namespace reshard
