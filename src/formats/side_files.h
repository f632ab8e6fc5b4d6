// The files beside the tensors, and which of them a writer carries along.
#pragma once

#include "formats/format.h"

namespace reshard {

enum class SideFile : uint8_t {
  kConfig,     ///< What describes the model, with the code that it names.
  kTokenizer,  ///< These only make sense as one set.
  kProcessor,
  kOfOneRank,  ///< RNG state and the like, which another set of ranks cannot use.
  kTrainingState,
  kUnknown,
};

SideFile kind_of_side_file(const fs::path& file);

Output copy_of(const fs::path& file);

/// Adds what a job needs beside its tensors to resume, and notes what cannot be carried.
void carry_side_files(const Checkpoint& checkpoint, const WriteOptions& options, Export& result);

}  // namespace reshard
