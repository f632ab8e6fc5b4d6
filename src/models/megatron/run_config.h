// The YAML in which Megatron-Bridge, NeMo 2 and newer releases of Megatron describe a run.
//
// Its fields are those of Megatron's config classes, some of which `args` spell otherwise. A
// function, a dtype or a class is a mapping whose `_target_` is a dotted name. That is only text
// here.
#pragma once

#include <optional>

#include "state/settings.h"

namespace reshard {

/// A flag of our own. It marks the `args` that were made from such a file.
inline constexpr std::string_view kFromRunConfigKey = "reshard_from_run_config";

/// Makes the `args` that would build and train the same model, if the file describes a model.
std::optional<Document> args_from_run_config(const Settings& config);

}  // namespace reshard
