// torch_dist saves some fused tensors as one key for each section, with the section's name added:
//
//   mixer.in_proj.weight.z, .x, .B, .C and .dt   are the rows of   mixer.in_proj.weight
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Joins the sections, under the names that the model has. Each joined tensor gets a rule, which
/// remembers how long its sections are. Sections of any other kind stay apart, as they are stored.
void join_sections(Checkpoint& checkpoint);

/// The parameters, with each tensor that `join_sections` has joined cut into its sections again.
std::vector<Parameter> with_sections_apart(const Checkpoint& checkpoint);

}  // namespace reshard
