// Makes one plain model of a LoRA adapter and its base.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

/// Whether a run holds an adapter without the base that it adapts.
bool lacks_base(const Checkpoint& run);

/// `run` is a whole peft model, or an adapter whose base is `like`. That may be null, and may also
/// supply adapter_config.json. Quantized weights must have been dequantized.
///
/// The result computes what the adapted model did. So a tied head is untied if only one of the two
/// was adapted, where peft's own merge would change both.
Checkpoint merge_adapter(const Checkpoint* like, Checkpoint run);

}  // namespace reshard
