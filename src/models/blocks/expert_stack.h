// Stacks a projection of all of a layer's experts into one tensor, and takes such a tensor apart.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

struct ExpertStack {
  /// What follows "mlp.experts." in the stack's name.
  std::string_view name;
  /// What follows an expert's number in the common names of the tensors that it holds.
  std::vector<std::string_view> members;
  /// The stack's axes, with a space between them. Each merges some of these, with the last one
  /// running fastest: 'E' for the experts, 'M' for the members, and 'R' and 'C' for a member's rows
  /// and columns. So in "E RM C", the rows of two members alternate.
  std::string_view axes;

  /// Both throw Malformed for shapes that do not fit. `put_together` leaves out the layers whose
  /// names start with `except`, if that is given.
  void take_apart(std::vector<Parameter>& parameters) const;
  void put_together(std::vector<Parameter>& parameters, std::string_view except = {}) const;
};

}  // namespace reshard
