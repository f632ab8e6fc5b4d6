// Reads a checkpoint that has been located, with the driver that found it.
#pragma once

#include "jobs/locate/locate.h"

namespace reshard {

/// The key and the optimizer's order in `wanted` are taken from `options`.
ReadOptions read_options(Context& context, const SourceOptions& options, PartsToRead wanted);

/// Reads it as its files are, without a look at whether they belong together.
Checkpoint read_located(const Located& located, const ReadOptions& options);

/// Reads it, refuses it if it is damaged, and gives a tied head its name back.
Checkpoint read_checked(const Located& located, const ReadOptions& options);

/// Locates it, and calls `read_checked`.
Checkpoint open_checkpoint(const Location& path, const SourceOptions& options, PartsToRead wanted);

/// Reads all parts, or only `part`. An optimizer that cannot be interpreted is left out, with a
/// warning.
Checkpoint open_for_comparing(const Location& path, const SourceOptions& options,
                              std::optional<Part> part,
                              PartsToRead::Order order = PartsToRead::Order::kUnknown);

}  // namespace reshard
