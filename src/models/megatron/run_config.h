// Reads the YAML in which Megatron-Bridge, NeMo 2 and newer releases of Megatron describe a run.
// Its fields are those of Megatron's config classes, some of which `args` spell otherwise. A
// function, a dtype or a class is a mapping whose `_target_` is a dotted name. That is only text
// here.
#pragma once

#include "state/settings.h"

namespace reshard {

/// A flag of our own. It marks the `args` that were made from a run_config.yaml.
inline constexpr std::string_view kFromRunConfigKey = "reshard_from_run_config";

/// Makes the `args` that build and train the model of a run_config.yaml, if it describes one.
std::optional<Document> args_from_run_config(const Settings& config);

/// Gives the name that a field of `args` has in Megatron's config classes.
std::string_view config_field_for(std::string_view key);

}  // namespace reshard
