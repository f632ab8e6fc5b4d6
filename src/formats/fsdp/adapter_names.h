// Which of its two names an adapter's weight has in accelerate's files. See state/adapter.h.
//
//                                               FULL     SHARDED
//   the whole model (save_state)                live     live
//   the adapter alone (the Trainer), FSDP1      peft's   peft's
//   the same with FSDP2, accelerate 1.13        peft's   peft's
//   the same with FSDP2, accelerate 1.16        live     peft's
//
// No FULL file serves both loaders. FSDP2's raises at peft's names, even beside the live ones, and
// peft skips the live names without an error. The optimizer always has the live names.
#pragma once

#include "formats/driver.h"

namespace reshard {

/// Gives a peft model's weights and optimizer the names that a job loads from `format`.
void name_adapter(Checkpoint& checkpoint, const WriteOptions& options, const FormatInfo& format,
                  Notes& notes);

}  // namespace reshard
