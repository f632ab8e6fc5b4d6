// Fuses several projections into one tensor, and takes such a tensor apart.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// The rows of the fused tensor are `groups` equal groups. Each has a stretch of every member.
struct Fusion {
  struct Member {
    std::string module;
    /// The number of its rows, in proportion to those of the other members.
    int64_t share = 1;
  };

  /// The last part of the fused module's name.
  std::string module;
  std::vector<Member> members;
  int64_t groups = 1;
  /// Whether the fused tensor has a first axis for the members, which must then be alike.
  bool has_member_axis = false;

  /// Both throw Malformed for shapes that do not fit.
  void take_apart(std::vector<Parameter>& parameters) const;
  void put_together(std::vector<Parameter>& parameters) const;
};

/// Throws Malformed unless the parts have the same scalars in the optimizer, such as the step. A
/// fused tensor can have only one of each.
void require_same_scalars(std::span<const Parameter> parts);

/// Reorders the rows. It views them as a tensor of the shape `axes`, and permutes that by `order`.
Parameter with_rows_permuted(const Parameter& parameter, Dims axes, std::vector<size_t> order);

}  // namespace reshard
