// The pieces that the built-in rules are written with.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

using Globs = std::vector<std::string>;
using Rules = std::vector<Rule>;

Rule vocabulary(Globs names);
Rule replicated(Globs names);
/// A column-parallel layer is cut by its outputs, and so is its bias.
Rule columns(const Globs& modules, size_t sections = 1);
/// A row-parallel layer is cut by its inputs, and every rank has its whole bias.
void add_rows(Rules& rules, const Globs& modules);

bool has_name(std::span<const Parameter> parameters, const std::string& glob);

/// The rules for a model of Megatron core or, with `is_legacy`, for one from before that.
Rules megatron_rules(const Checkpoint& checkpoint, std::span<const Parameter> parameters,
                     bool is_legacy);

}  // namespace reshard
