// `diff` compares two checkpoints as models.
#pragma once

#include "core/checkpoint.h"

namespace reshard {

Comparison diff(const Location& a, const Location& b, const DiffOptions& options);
/// The steps of `diff` that follow reading.
Comparison diff_models(std::array<Checkpoint, 2> models, const DiffOptions& options);
/// Compares tensors by their names as they are.
Comparison diff_tensors(std::span<const NamedTensor> a, std::span<const NamedTensor> b,
                        const Context& context);

}  // namespace reshard
