// Finds all that is wrong with a checkpoint, in one pass.
#pragma once

#include "engine/read/scanner.h"
#include "jobs/locate/read.h"

namespace reshard {

/// Throws only if there is no checkpoint that could be checked. The ranks of a process group divide
/// the tensors among them, and all get the whole verdict.
Verdict verify(const Location& checkpoint, const VerifyOptions& options,
               const ProcessGroup& processes = {});

/// Verifies a checkpoint that is already located, without reading its tensors' data.
Verdict verify_headers(const Located& located, const ReadOptions& options);

}  // namespace reshard
