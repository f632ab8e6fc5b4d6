// Moves the weights of norms between the two ways of storing them. A plain norm multiplies by its
// weight, and a zero-centred one by 1 plus its weight.
#pragma once

#include "models/blocks/architecture.h"

namespace reshard {

/// Which of a model's norms are zero-centred.
enum class Centring : uint8_t {
  kNone,
  kAll,
  kAllButDeltaNet,  ///< transformers has a plain norm at the output of a delta net.
};

/// Adds to each element in float32.
Tensor plus(const Tensor& tensor, float addend);

/// Takes parameters under the common names. Each norm whose centring differs gets 1 added or taken
/// away, in float32, since no narrower type holds the result. Returns what was added to each.
std::map<std::string, float> recentre_norms(std::vector<Parameter>& parameters, Centring from,
                                            Centring to);

}  // namespace reshard
