#pragma once

#include "formats/driver.h"

namespace reshard {

/// A folder that transformers and vLLM load as it is: a model, or a PEFT adapter.
WritePlan write_hf_folder(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
