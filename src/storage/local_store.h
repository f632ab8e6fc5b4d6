// The store of local and mounted files. This is the only code that touches the file system.
#pragma once

#include "base/context.h"

namespace reshard {

/// The context for one job, in which a path without a scheme is a local file.
std::shared_ptr<Context> make_context(JobSettings settings = {}, Frontend frontend = {});

/// Opens a new file in $TMPDIR to write and read. It has no name, and is gone once it is closed.
std::unique_ptr<Store::File> open_temporary_file();

}  // namespace reshard
