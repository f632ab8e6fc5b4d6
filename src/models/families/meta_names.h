// The names of Meta's Llama, and those of torchtitan, which grew out of them.
#pragma once

#include "models/blocks/naming.h"

namespace reshard {

/// Each release of torchtitan has changed some names. A job loads only those of its own.
enum class MetaDialect : uint8_t {
  kMeta,     ///< Meta's own files, and torchtitan up to release 0.2.
  kTitan03,  ///< Queries, keys and values are in a module of their own.
  kTitan04,  ///< They are fused, and so are the two inputs of each MLP.
};

/// Tells the dialect by the names of a checkpoint.
MetaDialect meta_dialect_of(std::span<const Parameter> parameters);

Naming meta_naming(MetaDialect dialect, const Architecture& model);

/// Lists the features of a model that torchtitan has no module for.
std::vector<std::string> blocks_that_titan_lacks(const Architecture& model);

}  // namespace reshard
