// Writes a Hugging Face folder, and checks its weights against those of the base model.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// Plans a folder that transformers and vLLM load as it is: a model, or a PEFT adapter.
WritePlan write_hf_folder(const Checkpoint& checkpoint, const WriteOptions& options);

/// Gives the weights the base's names, since transformers 5 runs some models under other names than
/// they are published with. Second names of tied weights are left out if the base leaves them out.
void follow_base(std::vector<NamedTensor>& weights, const Checkpoint& base, Notes& notes);

/// Throws one error that lists every name that only one side has, and every shape that differs. If
/// `head_is_tied`, either side may lack the head.
void require_like(std::span<const NamedTensor> weights, const Checkpoint& base, bool head_is_tied);

/// Checks an adapter in that way, against another adapter or against the model that it adapts.
void require_adapter_like(std::span<const NamedTensor> weights, const Checkpoint& base);

}  // namespace reshard
