// transformers 5 runs some models under other names than their files have.
#pragma once

#include <map>

#include "core/state_dict.h"

namespace reshard {

/// Maps each of the `live` names that `published` spells in another way to that spelling.
std::map<std::string, std::string> published_names(std::span<const NamedTensor> live,
                                                   std::span<const NamedTensor> published);

}  // namespace reshard
