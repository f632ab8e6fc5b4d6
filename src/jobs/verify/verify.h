// Finds all that is wrong with a checkpoint, in one pass.
#pragma once

#include "engine/read/scanner.h"
#include "jobs/locate/read.h"

namespace reshard {

/// Throws only if there is no checkpoint that could be checked. The ranks of a process group share
/// the tensors' data out, and all get the whole verdict.
Verdict verify(const Location& checkpoint, const VerifyOptions& options,
               const ProcessGroup& processes = {});

/// The same for a checkpoint that is already found.
Verdict verify(const Located& located, const ReadOptions& options, bool is_quick);

}  // namespace reshard
