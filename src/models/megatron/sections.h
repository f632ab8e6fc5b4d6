// The inputs of Mamba and of a delta net are fused tensors with sections of unequal lengths. Each
// tensor rank has a part of every section. torch_dist saves each section under a key of its own:
//
//   mixer.in_proj.weight.z, .x, .B, .C and .dt   are the rows of   mixer.in_proj.weight
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Gives a rule for each such tensor whose block shows the lengths. `parameters` may be one rank's.
std::vector<Rule> section_rules(std::span<const Parameter> parameters);

/// Joins the sections, under the names that the model has. Each joined tensor gets a rule, which
/// remembers how long its sections are. Sections of any other kind stay apart, as they are stored.
void join_sections(Checkpoint& checkpoint);

/// The parameters, with each such tensor cut into its sections.
std::vector<Parameter> with_sections_apart(const Checkpoint& checkpoint);

}  // namespace reshard
