// Puts the shares of vLLM's workers together, under the names of transformers.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard::vllm {

/// What one worker has of a tensor, and the file that holds it.
struct Share {
  Tensor tensor;
  Location file;
};

/// Gives the whole tensors that the shares of one of vLLM's tensors make, or none if the name is
/// not that of a tensor in a dense Llama. Throws Malformed if a shape does not fit the model.
std::vector<NamedTensor> join_shares(const std::string& name, std::span<const Share> shares,
                                     const Architecture& model);

}  // namespace reshard::vllm
