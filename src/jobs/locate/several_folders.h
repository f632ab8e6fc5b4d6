// Each node of a run may have saved to a disk of its own. These show such folders as one.
#pragma once

#include "engine/ranks/process_group.h"
#include "storage/files.h"

namespace reshard {

/// Whether a file is a checkpoint's tensors or its index, so that all copies of it must be equal.
bool must_be_equal_everywhere(const Path& file);

/// The step that the name or the Trainer's state of a folder gives, or else those of its parent.
/// The data of a DCP record none.
std::optional<int64_t> stated_step(const Location& folder);

/// Throws if the folder `inner` states different steps within `folder` and `others`.
void require_one_step(const Location& folder, std::span<const std::string> others,
                      const Path& inner);

/// Shows the files of `others` in `folder`. Of a side file, the first folder that has it counts.
Location with_folders(const Location& folder, std::span<const std::string> others);

/// Shows in `folder` the files that any rank has there. Every rank must call this. If all see the
/// same files, the result is `folder` itself.
Location with_files_of_all_ranks(const Location& folder, const ProcessGroup& processes);

}  // namespace reshard
