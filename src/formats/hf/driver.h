// A folder of whole weights under Hugging Face's file names: a model or a PEFT adapter.
#pragma once

#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kHfFormat{.name = "hf", .framework = Framework::kTransformers};

FormatDriver hf_driver();

}  // namespace reshard
