// What several drivers need to give a checkpoint the form that their framework loads.
#pragma once

#include "transforms/translate.h"

namespace reshard {

/// Gives a checkpoint the weights, the optimizer and the scheduler that a PyTorch job loads from
/// `target`. `like` is a save of the new job or its base model, and may be null.
Checkpoint adapt_to_pytorch(Checkpoint source, const FormatInfo& target, const Checkpoint* like,
                            const Translation& translation);

/// Removes or simplifies the extras that a job could unpickle only with Megatron installed.
void leave_out_megatron_objects(Checkpoint& source);

/// Throws if `source` has an optimizer. `reason` follows the word "since" in the message.
void refuse_optimizer(const Checkpoint& source, std::string_view reason);
/// Throws if the optimizer's groups lack their learning rates and other settings, as they do in a
/// save with DeepSpeed's elastic_checkpoint.
void require_settings(const Checkpoint& source);
/// Throws if any option of `translation` is given. Call it for a source that needs no translation.
void refuse_translation_options(const Checkpoint& source, const Translation& translation);

}  // namespace reshard
