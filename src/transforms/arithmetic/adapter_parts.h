// Sorts the tensors of a peft model by what they are to its base, whose names they are given.
#pragma once

#include <map>

#include "core/checkpoint.h"
#include "transforms/arithmetic/lora.h"

namespace reshard {

struct AdapterParts {
  /// A module, and how many wrappers lie around the one that has the factors. peft wraps a module
  /// once for each of its parameters that it adapts.
  using Wrapper = std::pair<std::string, int64_t>;

  std::map<Wrapper, LoraFactors> factors;
  /// The rows of trainable tokens, by their modules.
  std::map<std::string, Tensor> tokens;
  /// The trained copies of `modules_to_save`, where the names tell them from the base's own.
  std::vector<NamedTensor> copies;
  /// Every other tensor: the whole base, or the few of its tensors that peft saves with an adapter.
  std::vector<NamedTensor> plain;
};

/// Takes peft's live names or its saved ones. Throws for a tensor of any method but LoRA.
/// `has_base` says whether the run holds the whole model.
AdapterParts parts_of_adapter(const Checkpoint& run, bool has_base);

}  // namespace reshard
