// Some fused tensors are saved as one key for each of their sections, with the section's name
// added:
//
//   mixer.in_proj.weight.z, .x, .B, .C and .dt   are the rows of   mixer.in_proj.weight
#pragma once

#include <span>
#include <vector>

#include "core/checkpoint.h"

namespace reshard {

/// Joins the sections, under the names that the model has. Each joined tensor gets a rule, which
/// remembers how long its sections are. Sections of any other kind stay apart, as they are stored.
void join_sections(Checkpoint& checkpoint);

/// The inverse, for the tensors that have such a rule.
std::vector<Parameter> with_sections_apart(const Checkpoint& checkpoint);

}  // namespace reshard
