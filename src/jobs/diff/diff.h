// `diff` compares two checkpoints as models.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

Comparison diff(const Location& a, const Location& b, const DiffOptions& options);
/// Aligns and compares two checkpoints that are already read.
Comparison diff_models(std::array<Checkpoint, 2> models, const DiffOptions& options);
/// Compares two lists of tensors by name, without aligning them first.
Comparison diff_tensors(std::span<const NamedTensor> a, std::span<const NamedTensor> b,
                        const Context& context);

}  // namespace reshard
