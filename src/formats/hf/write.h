// Writes a Hugging Face folder.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// Plans a folder that transformers and vLLM load as it is: a model, or a PEFT adapter.
WritePlan write_hf_folder(const Checkpoint& checkpoint, const WriteOptions& options);

}  // namespace reshard
