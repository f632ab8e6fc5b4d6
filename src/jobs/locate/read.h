// Reads a checkpoint that has been located, with the driver that found it.
#pragma once

#include "jobs/locate/locate.h"

namespace reshard {

/// The options for a reader. The key and the optimizer's order come from `options`, not `parts`.
ReadOptions read_options(Context& context, const SourceOptions& options, PartsToRead parts);

/// Reads a checkpoint without checking whether its files belong together.
Checkpoint read_located(const Located& located, const ReadOptions& options);

/// Reads a checkpoint, throws if it is damaged, and gives a tied head its name back.
Checkpoint read_checked(const Located& located, const ReadOptions& options);

/// Locates a checkpoint, and reads it with `read_checked`.
Checkpoint open_checkpoint(const Location& path, const SourceOptions& options, PartsToRead parts);

/// Reads all parts of a checkpoint, or only `part`. In the first case, an optimizer that cannot be
/// interpreted is left out with a warning.
Checkpoint open_for_comparing(const Location& path, const SourceOptions& options,
                              std::optional<Part> part,
                              PartsToRead::Order order = PartsToRead::Order::kUnknown);

}  // namespace reshard
