// Writes values as a pickle of protocol 2, the only one that torch.load(weights_only=True) takes.
#pragma once

#include "core/value.h"

namespace reshard {

/// Gives the persistent id for a storage.
using PersistentSaver = std::function<Value(const Storage&)>;

/// Returns the pickle of `root`. Throws Malformed for a value that is nested too deeply.
std::string pickle(Value root, const PersistentSaver& save_persistent = {});

}  // namespace reshard
