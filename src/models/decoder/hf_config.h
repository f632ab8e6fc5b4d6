// config.json of Llama, Mistral, Qwen2, Qwen3, Mixtral, Qwen3-MoE and GPT-2.
#pragma once

#include "models/decoder/architecture.h"
#include "state/settings.h"

namespace reshard {

bool is_translatable(std::string_view model_type);

/// Throws for any other model_type.
Architecture architecture_in_config(const Settings& config);

/// Mistral has Llama's tensors, so this never says "mistral". Throws if none fits.
std::string model_type_for(const Architecture& architecture, const Anatomy& anatomy);

/// Throws if it would need a setting that is not recorded.
Document config_for(const Architecture& architecture, const Anatomy& anatomy);

}  // namespace reshard
